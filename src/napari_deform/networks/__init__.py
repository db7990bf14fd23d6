"""The neural networks and their training. Only this package imports PyTorch."""
