"""The spec and site step of `Describe` with differential privacy."""
