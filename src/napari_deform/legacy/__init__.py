"""Read-only support for files of earlier formats."""
