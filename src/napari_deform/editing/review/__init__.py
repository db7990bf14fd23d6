"""The review of a directory of cases: its files, its migration, and what is computed over all its cases."""
