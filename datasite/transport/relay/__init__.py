"""A TCP relay for sites that allow no inbound connections, and its clients."""
