"""The researcher's view of a site: its datasets' descriptions and mocks."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import pandas as pd

from datasite.core.text import format_list
from datasite.data import frames, mock, summary, validation
from datasite.data.columns import Column, unpack_columns
from datasite_proto.v1.data_pb2 import Description
from datasite_proto.v1.site_pb2 import DatasetName, Nothing, RequestStatus
from researcher.coordinator import event_loop
from researcher.coordinator.connection import Connection
from researcher.errors import UnknownNameError, public_api


class NameMapping[T](Mapping[str, T]):
    """A read-only mapping whose lookup error lists the valid names."""

    def __init__(self, items: Mapping[str, T], error_prefix: str) -> None:
        self._items, self._error_prefix = dict(items), error_prefix

    def __getitem__(self, name: str) -> T:
        if isinstance(name, str) and name in self._items:
            return self._items[name]
        choices = format_list(self._items)
        if not isinstance(name, str):
            raise UnknownNameError(f"Pass each name as a separate string: {choices}.")
        raise UnknownNameError(f"{self._error_prefix} {name!r}. Choose from: {choices}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self._items.values())) or "(none)"


class Dataset:
    """The published description and the mock of one dataset at one site."""

    def __init__(self, connection: Connection, description: Description) -> None:
        validation.check_description(description)
        self.fields = [column.field for column in description.columns]
        self._connection, self.description = connection, description
        self.name, self.version = description.name, description.version
        self.columns = [field.name for field in self.fields]

    @property
    def table(self) -> pd.DataFrame:
        """The published summary, with one row per column."""
        return pd.DataFrame(summary.format_rows(self.description), columns=summary.COLUMN_HEADERS)

    @property
    def levels(self) -> dict[str, list[str]]:
        """Each text column's published levels, as this site spells them."""
        return {c.field.name: list(c.levels) for c in self.description.columns if c.levels}

    @property
    @public_api
    def mock(self) -> frames.Data:
        """Synthetic rows with the columns and dtypes of the real data."""
        return frames.columns_to_data(self.mock_columns, self.fields, self.description.arrays)

    @cached_property
    def mock_columns(self) -> list[Column]:
        if not self.description.own_mock:
            return mock.generate_mock(self.description)
        call = self._connection.call_streaming("GetMock", DatasetName(name=self.name))
        chunks = event_loop.run_blocking(call)
        columns = unpack_columns(b"".join(chunk.data for chunk in chunks))
        validation.check_mock(columns, self.description)
        return columns

    def __repr__(self) -> str:
        return summary.format_headline(self.description)

    def __str__(self) -> str:
        """Return the full description. pandas would truncate `table` to the terminal width."""
        table = self.table.set_index(summary.COLUMN_HEADERS[0])
        return f"{self!r}\n{table.to_string(index_names=False)}"


class Site:
    """A joined site, with its `name`, `address` and `datasets`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.name, self.address = connection.name, connection.invite.address

    @property
    @public_api
    def datasets(self) -> NameMapping[Dataset]:
        """The site's current datasets by name, fetched on each access."""
        return event_loop.run_blocking(self.fetch_datasets())

    async def fetch_datasets(self) -> NameMapping[Dataset]:
        descriptions = await self.connection.call_streaming("ListDatasets", Nothing())
        datasets = {item.name: Dataset(self.connection, item) for item in descriptions}
        return NameMapping(datasets, f"{self.name} cannot find the dataset")

    async def fetch_requests(self) -> list[RequestStatus]:
        return await self.connection.call_streaming("ListRequests", Nothing())

    def __repr__(self) -> str:
        return f"{self.name} at {self.address}"
