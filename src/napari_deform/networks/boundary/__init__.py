"""The network that locates a boundary along normal profiles."""
