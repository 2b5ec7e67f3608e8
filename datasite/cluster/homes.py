"""Creates the homes of a local cluster: initializes them, pins partners and imports data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from datasite.core.errors import DatasiteError
from datasite.core.settings import parse_settings
from datasite.core.text import check_name
from datasite.data import frames
from datasite.data.columns import Table
from datasite.data.dataset import prepare_dataset
from datasite.data.sources.files import read_file, validate_table
from datasite.data.sources.options import ReadOptions
from datasite.services import imports, partners
from datasite.store.home import DATABASE, Home, find_free_address
from datasite_crypto import MIN_SITES

Source = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any]


def find_homes(directory: Path) -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(directory.glob(f"*/{DATABASE}"))}


def create_homes(
    directory: Path,
    sources: Mapping[str, Source],
    dataset: str,
    options: ReadOptions,
    person: str = "",
    rules: Mapping[str, Any] | None = None,
) -> dict[str, Path]:
    """Create any missing homes in `directory`, import `sources`, and return each home's path.

    All sources are read before anything is stored, so an invalid source changes nothing.
    """
    check_name(dataset, "dataset")
    new_names = [check_name(name, "site") for name in sources]
    names = list(dict.fromkeys([*new_names, *find_homes(directory)]))
    if len(names) < MIN_SITES:
        raise DatasiteError(f"A sum needs at least {MIN_SITES} sites. Got {len(names)}.")
    tables = {name: _read_source(name, source, options) for name, source in sources.items()}
    rules = {"job_threads": max(1, (os.cpu_count() or 1) // len(names)), **(rules or {})}
    small_count = parse_settings({"address": "any:1", "listen": "any:1", **rules}).small_count
    prepared = {name: prepare_dataset(tables[name], None, person, small_count) for name in tables}
    cards, used_addresses = [], set[str]()
    for name in names:
        if not (directory / name / DATABASE).exists():
            address = find_free_address(used_addresses)
            Home.create(directory / name, name, address, **rules).database.close()
        with Home(directory / name) as home:
            cards.append(home.card)
            used_addresses.add(home.settings.address)
    for name in names:
        with Home(directory / name) as home:
            partners.pin_partners(home, [card for card in cards if card != home.card])
            if name in tables:
                imports.add_dataset(home, dataset, prepared[name], tables[name], None)
    return {name: directory / name for name in names}


def _read_source(name: str, source: Source, options: ReadOptions) -> Table:
    try:
        if isinstance(source, pd.DataFrame):
            return validate_table(frames.frame_to_table(source))
        if isinstance(source, Mapping):
            return validate_table(frames.arrays_to_table(source))
        if isinstance(source, str | os.PathLike):
            return read_file(Path(source).expanduser(), options)
        raise DatasiteError("Give a file's path, a DataFrame or a dict of arrays.")
    except DatasiteError as error:
        raise DatasiteError(f"{name}: {error}") from None
