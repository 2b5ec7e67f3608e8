"""The wire contract and its generated stubs. Run `make stubs` after changing a .proto file."""
