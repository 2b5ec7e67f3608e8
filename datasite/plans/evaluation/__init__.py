"""The spec and site step of `Evaluation`."""
