"""Shape priors, posterior fitting and pins, for any topology."""
