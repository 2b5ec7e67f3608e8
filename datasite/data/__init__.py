"""Datasets: file readers, columnar storage, public descriptions and mocks."""
