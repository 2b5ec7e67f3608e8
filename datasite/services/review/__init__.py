"""Builds the data that an owner needs in order to decide on a request."""
