"""Trained snakes and m-reps for napari, the command line and Python.

`__init__.pyi` lists the names. They are loaded on first use, so that `--help` and napari's start stay quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
