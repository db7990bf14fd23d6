"""The napari plugin. Only this package imports napari or Qt, and it holds no mathematics."""
