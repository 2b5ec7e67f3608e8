"""The daemon. It holds the keys, and never imports torch or runs submitted code."""
