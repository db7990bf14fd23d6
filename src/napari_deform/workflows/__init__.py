"""The use cases, each written once for the command line, the API and the dock."""
