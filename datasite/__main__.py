"""Runs the `datasite` command as `python -m datasite`."""

from datasite.cli import main

main()
