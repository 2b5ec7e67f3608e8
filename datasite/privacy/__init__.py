"""Differential privacy at a site: its parameters, noise calibration and noisy queries.

The noise depends only on a request's spec, so the guarantee holds for any round arguments.
"""
