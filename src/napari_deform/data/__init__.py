"""Value types: structures, annotations, prompts, corrections, shapes and fits."""
