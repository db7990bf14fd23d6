"""Shape correspondence, population statistics and their reports."""
