"""The spec and site steps of `Describe`."""
