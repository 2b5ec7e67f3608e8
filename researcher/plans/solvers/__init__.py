"""Numerical methods that work on securely aggregated sums, shared by the plans' drivers."""
