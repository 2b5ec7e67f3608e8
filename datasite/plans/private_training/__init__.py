"""The spec and site steps of `Training` with differential privacy."""
