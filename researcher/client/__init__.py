"""The researcher's client: credentials, datasets, request submission and studies."""
