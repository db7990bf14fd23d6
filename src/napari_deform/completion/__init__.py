"""From a few marks on a scan to a whole structure, with no trained model."""
