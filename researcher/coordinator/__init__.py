"""The coordinator of secure aggregation: connections to sites, readiness checks and rounds."""
