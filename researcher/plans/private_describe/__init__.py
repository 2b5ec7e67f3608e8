"""The `Describe` plan with differential privacy."""
