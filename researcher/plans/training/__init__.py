"""The `Training` plan, and the training loop that its private variant shares."""
