"""Between napari's layers and our scans, drawings and shapes."""
