"""Model specs, built-in networks, uncertainty methods, prediction and metric sums."""
