"""Reading and writing of scans, labels, tables, datasets and outputs."""
