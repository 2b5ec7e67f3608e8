"""The `Training` plan with differential privacy."""
