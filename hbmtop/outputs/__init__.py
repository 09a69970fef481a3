"""Frames without a screen: plain text, JSON, Prometheus and reports."""
