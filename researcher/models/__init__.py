"""Trained models on the researcher's side: prediction, storage and robustness checks."""
