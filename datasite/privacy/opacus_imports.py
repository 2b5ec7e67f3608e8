"""Imports from Opacus that leave the program's logging configuration unchanged."""

import logging

# Opacus calls `logging.basicConfig`, which does nothing while there is a handler.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus import GradSampleModule
    from opacus.accountants.utils import get_noise_multiplier
finally:
    logging.root.removeHandler(_placeholder)

__all__ = ["GradSampleModule", "get_noise_multiplier"]
