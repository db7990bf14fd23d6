"""Output directories, reports and HTML pages."""
