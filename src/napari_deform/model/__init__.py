"""Models of one or more structures: training from annotations, inference on scans, and serialization."""
