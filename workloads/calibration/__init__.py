"""Measure what a device really delivers, with torch, and write it as an accelerator file."""
