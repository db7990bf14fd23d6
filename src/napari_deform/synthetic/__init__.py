"""Seeded phantoms with known ground truth. None is derived from a real person."""
