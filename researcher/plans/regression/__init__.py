"""The `Regression` plan: generalised linear models."""
