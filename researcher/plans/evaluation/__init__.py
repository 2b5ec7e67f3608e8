"""The `Evaluation` plan, and the metrics that `Training` shares with it."""
