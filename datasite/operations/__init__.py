"""Site operations: status, diagnostics, backup and restore."""
