"""Persistent state of a site: its home directory, database, keys and dataset files."""
