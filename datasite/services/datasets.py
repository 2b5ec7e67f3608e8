"""Read-only queries on published datasets."""

from datasite.data.dataset import Dataset
from datasite.store import datasets
from datasite.store.home import Home


def list_datasets(home: Home) -> list[Dataset]:
    with home.read() as db:
        return [datasets.get_dataset(db, name) for name in datasets.list_names(db)]


def get_dataset(home: Home, name: str) -> Dataset:
    with home.read() as db:
        return datasets.get_dataset(db, name)
