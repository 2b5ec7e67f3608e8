"""The implementations of `RoundBackend`: real sites over gRPC, and sites in this process."""
