"""Utilities shared by every layer: errors, settings, files, text and tensor trees."""
