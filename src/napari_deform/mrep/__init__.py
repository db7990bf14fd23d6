"""3D shapes: m-reps that never fold or intersect themselves (Han et al. 2007)."""
