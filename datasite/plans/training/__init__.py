"""The spec, strategies and site steps of `Training`."""
