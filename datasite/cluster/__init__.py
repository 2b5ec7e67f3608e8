"""A local cluster: real daemons on loopback, with TLS, approval and secure aggregation."""
