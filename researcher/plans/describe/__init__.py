"""The `Describe` plan without differential privacy."""
