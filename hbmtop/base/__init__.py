"""Errors, limits, and reading files as people save them."""
