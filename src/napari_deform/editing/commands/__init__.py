"""The commands that change a `CaseDocument`. A `structure_id` of None means all structures."""
