"""Extracts from a function the source code that owners review and sites run."""

from researcher.client.source.collect import extract_source

__all__ = ["extract_source"]
