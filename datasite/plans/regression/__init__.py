"""The spec and site steps of `Regression`."""
