"""Scans, curves, meshes and masks, all in millimetres."""
