"""Errors, progress reporting and thread limits."""
