"""The researcher's side of the built-in plans: options, drivers and results."""
