"""Dataset discovery, and loading of labelled and unlabelled cases."""
