"""Case documents, their commands and history, and the review store. It does not import Qt."""
