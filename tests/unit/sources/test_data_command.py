"""The `datasite data` commands."""

import json

import pytest
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

from datasite.cli import data
from datasite.core.errors import DatasiteError
from datasite.data import columns, frames
from datasite.services import imports
from datasite.store import datasets
from datasite.store.home import Home
from support.saved_files import COLUMN_NAMES, EXPECTED_FRAME, make_rows, replace_cell, save_file


@pytest.fixture
def home(tmp_path):
    Home.create(tmp_path / "home", "site", "127.0.0.1:50051").database.close()
    return tmp_path / "home"


def run_data_command(home, *arguments, **options):
    argv = [*map(str, arguments), "--home", str(home)]
    return CliRunner().invoke(data.app, argv, catch_exceptions=False, **options)


def get_dataset_info(home):
    return json.loads(run_data_command(home, "show", "heart", "--json").stdout)


def read_stored_frame(home):
    with Home(home) as site, site.read() as db:
        unpacked = columns.unpack_columns(
            b"".join(datasets.read_packed_columns(db, "heart", COLUMN_NAMES, mock=False))
        )
    return frames.columns_to_data(unpacked, [column.field for column in unpacked], False)


def test_each_import_stores_the_table_as_a_new_version(home, tmp_path):
    EXPECTED_FRAME.to_parquet(tmp_path / "a.parquet")
    files = [save_file(make_rows(), tmp_path / name) for name in ("a.csv", "a.tsv", "a.xlsx")]
    for version, file in enumerate([*files, tmp_path / "a.parquet"], 1):
        assert (
            f"Added heart, version {version}."
            in run_data_command(home, "add", "heart", file, "-y").stdout
        )
        assert_frame_equal(read_stored_frame(home), EXPECTED_FRAME)
    run_data_command(home, "remove", "heart", "--yes")
    assert "No datasets yet" in run_data_command(home, "list").stdout
    assert "version 5" in run_data_command(home, "add", "heart", files[0], "--yes").stdout


def test_rejected_declined_or_interrupted_import_changes_nothing(home, tmp_path, monkeypatch):
    file = tmp_path / "a.csv"
    run_data_command(home, "add", "heart", save_file(make_rows(), file), "--yes")
    with pytest.raises(DatasiteError, match="row 7 has 'old'"):
        run_data_command(
            home, "add", "heart", save_file(replace_cell(7, "age", "old"), file), "--yes"
        )
    save_file(make_rows(age=lambda age: age + 1), file)
    with pytest.raises(DatasiteError, match="Nothing was changed"):
        run_data_command(home, "add", "heart", file, input="n\n")

    def interrupt(column, pack=columns.pack_column):
        if column.name == "cost":
            raise KeyboardInterrupt
        return pack(column)

    monkeypatch.setattr(imports, "pack_column", interrupt)
    assert run_data_command(home, "add", "heart", file, "--yes").exit_code == 130
    assert get_dataset_info(home)["version"] == 1
    assert_frame_equal(read_stored_frame(home), EXPECTED_FRAME)


def test_headerless_file_imports_with_options_suggested_by_errors(home, tmp_path):
    file = save_file("63.0,?,1\n41.0,204,?\n57.0,236,2\n", tmp_path / "processed.data")
    argv = ["add", "heart", file, "--yes"]
    with pytest.raises(DatasiteError, match="--columns a,b,c"):
        run_data_command(home, *argv)
    with pytest.raises(DatasiteError, match=r"pass --missing '\?'\.$"):
        run_data_command(home, *argv, "--columns", "age,chol,ca")
    run_data_command(home, *argv, "--columns", "age,chol,ca", "--missing", "?")
    assert get_dataset_info(home)["rows"] == 3


def test_new_version_inherits_person_column_unless_overridden(home, tmp_path):
    file = save_file(make_rows(id=lambda _: "007"), tmp_path / "a.csv")
    run_data_command(home, "add", "heart", file, "--yes", "--person", "id")
    run_data_command(home, "add", "heart", file, "--yes")
    assert get_dataset_info(home)["people"] == 1
    with pytest.raises(DatasiteError, match="named people by 'id'"):
        run_data_command(home, "add", "heart", file, "--yes", "--columns", "age")
    run_data_command(home, "add", "heart", file, "--yes", "--person", "")
    assert get_dataset_info(home)["people"] == 6


def test_only_slow_import_logs_progress(home, tmp_path, monkeypatch):
    file = save_file(make_rows(), tmp_path / "a.csv")
    assert not run_data_command(home, "add", "heart", file, "--yes").stderr
    monkeypatch.setattr(data, "_PROGRESS_INTERVAL_SECONDS", 0)
    output = run_data_command(home, "add", "heart", file, "--yes").stderr
    assert "Checking column 3 of 8" in output and "Storing 6 rows" in output


def test_level_containing_comma_is_quoted(home, tmp_path):
    file = save_file(
        [["work", "n"], *[["Farming, unskilled", 1], ["Office", 2]] * 10], tmp_path / "a.csv"
    )
    assert (
        '"Farming, unskilled", Office'
        in run_data_command(home, "add", "heart", file, "--yes").stdout
    )


def test_terminal_escape_sequences_in_file_are_escaped(home, tmp_path):
    table = [["\x1b[2JTitle"], ["[red]\x1b[8mid", *COLUMN_NAMES[1:]], *make_rows()[1:]]
    output = run_data_command(
        home, "add", "heart", save_file(table, tmp_path / "a.csv"), "--yes"
    ).stdout
    assert "\x1b" not in output and r"Note: [red]\x1b[8mid: kept as text" in output
