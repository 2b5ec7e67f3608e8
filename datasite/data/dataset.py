"""Prepares a table for storage: its description, its person counts and a validated mock."""

from dataclasses import dataclass

import numpy as np

from datasite.core.text import format_list
from datasite.data.columns import Table, normalize_name
from datasite_proto.v1.data_pb2 import Description
lazy from datasite.data import own_mock
lazy from datasite.data.describe import count_people_with_values, describe_table, get_person_indices

_MAX_STORED_ROW_COUNTS = 1000


@dataclass(frozen=True)
class Dataset:
    """The public description, and exact counts that only the owner sees.

    The field names are columns of the `datasets` SQL table.
    """

    description: Description
    rows: int
    people: int
    people_by_column: dict[str, int]
    most_rows: list[int]  # the largest per-person row counts, in descending order

    def get_min_rows_for_people(self, people: int) -> int:
        """Return the smallest row count guaranteed to span `people` distinct people."""
        if people < 1:
            return 0
        unlisted_count = max(0, people - 1 - len(self.most_rows))
        return sum(self.most_rows[: people - 1]) + unlisted_count * self.most_rows[-1] + 1


def prepare_dataset(table: Table, mock: Table | None, person: str, min_people: int) -> Dataset:
    """Describe `table`, count its people, and validate the owner's `mock`, if any.

    Where only `table` has missing values, `mock` gains one in place and `table.notes` reports it.

    Args:
        table: The real data.
        mock: The owner's mock, or None to have one generated from the description.
        person: Name of the person ID column, or "" if each row is one person.
        min_people: Minimum number of people that a published value must be derived from.
    """
    min_people = max(min_people, 1)
    description = describe_table(table, person, min_people)
    if mock:
        own_mock.check_own_mock(mock, table, description, min_people)
        if changed_columns := own_mock.add_missing_values(mock, description):
            table.notes.append(
                f"The data has missing values in {format_list(changed_columns)}, and the mock "
                "had none. Its last row now does, so that dry runs cover them."
            )
        description.own_mock = True
    person_indices = get_person_indices(table, person)
    rows_per_person = np.sort(np.bincount(person_indices))[::-1]
    people_by_column = {
        normalize_name(c.name): count_people_with_values(c, person_indices) for c in table.columns
    }
    most_rows = rows_per_person[:_MAX_STORED_ROW_COUNTS].tolist()
    return Dataset(description, table.rows, len(rows_per_person), people_by_column, most_rows)
