"""The sites' side of each built-in plan: one directory each, listed in `registry`."""
