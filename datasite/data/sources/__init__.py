"""Readers for the file formats that an owner can import. The entry point is `files.read_file`."""
