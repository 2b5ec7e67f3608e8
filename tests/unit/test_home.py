"""A site's home: schema migrations, storage failures, settings and CLI conventions."""

import contextlib
import os
import re
import resource
import sqlite3
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import typer
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, inspect

from datasite.cli import build_app
from datasite.core.settings import Settings
from datasite.store import schema
from datasite.store.home import DATABASE, SETTINGS, Home
from support.cluster import run_command
from support.owner import find_files_containing, read_column, run_owner_command, run_owner_json


@pytest.fixture
def home(tmp_path):
    run_owner_command(tmp_path / "home", "init", "zurich")
    return tmp_path / "home"


def prepare_import_command(home, **arrays):
    np.savez(home.parent / "data.npz", **arrays)
    return ["data", "add", "ward", home.parent / "data.npz", "--yes"]


def describe_schema(db):
    inspector = inspect(db)
    return {
        table: repr(
            [
                inspector.get_columns(table),
                inspector.get_pk_constraint(table),
                inspector.get_indexes(table),
                inspector.get_unique_constraints(table),
            ]
        )
        for table in set(inspector.get_table_names()) - {"alembic_version"}
    }


def test_migrations_produce_the_declared_schema(home):
    with Home(home) as site, site.read() as db, create_engine("sqlite://").begin() as declared:
        context = MigrationContext.configure(db, opts={"compare_server_default": True})
        assert context.get_current_revision() == schema.FORMAT
        assert compare_metadata(context, schema.metadata) == []
        schema.metadata.create_all(declared)
        assert describe_schema(db) == describe_schema(
            declared
        )  # Alembic does not compare primary keys


def test_newer_database_is_rejected_unmodified(home):
    with contextlib.closing(sqlite3.connect(home / DATABASE)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '999'")
    before = (home / DATABASE).read_bytes()
    assert "Upgrade Datasite" in run_owner_command(home, "invite", "ada", ok=False)
    assert (home / DATABASE).read_bytes() == before


def test_corrupt_database_is_reported(home):
    (home / DATABASE).write_bytes(b"not SQLite" * 100)
    assert "Restore it from a backup" in run_owner_command(home, "requests", "list", ok=False)


def test_full_disk_during_import_keeps_previous_data(home):
    run_owner_command(home, *prepare_import_command(home, x=np.arange(50)))
    replace_command = prepare_import_command(home, x=np.arange(1_000_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = (
        "import resource; from datasite.cli import main;"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, {limits[1]})); main()"
    )
    with Home(home):  # as a running daemon would, this keeps the write-ahead log in place
        process = subprocess.run(
            [sys.executable, "-c", script, *replace_command, "--home", home],
            capture_output=True,
            text=True,
        )
        assert len(list((home / "data").iterdir())) == 1
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "Nothing was changed. Check that the disk has room" in process.stderr
    assert read_column(home, "ward", "x") == list(range(50))
    assert "2 entries" in run_owner_command(home, "log", "--verify")
    assert "version 2" in run_owner_command(home, *replace_command)


def test_replaced_and_removed_rows_are_erased_from_disk(home):
    def find_value_on_disk(number):
        return find_files_containing(home, np.int64(number).tobytes())

    with Home(home):
        for secret in (0x1122334455667788, 0x2233445566778899):
            run_owner_command(
                home, *prepare_import_command(home, x=np.append(np.arange(5000), secret))
            )
            assert find_value_on_disk(secret)
        assert not find_value_on_disk(0x1122334455667788)
        run_owner_command(home, "data", "remove", "ward", "--yes")
        assert not find_value_on_disk(secret)


def test_init_keeps_the_home_private_and_never_overwrites_one(home):
    assert all(path.stat().st_mode & 0o077 == 0 for path in [home, *home.iterdir()])
    card = run_owner_command(home, "card")
    assert "already holds a site" in run_owner_command(home, "init", "bern", ok=False)
    assert run_owner_command(home, "card") == card


def test_adding_a_peer_cannot_replace_a_pinned_name_or_key(home, tmp_path):
    cards = []
    for name in ("real", "impostor"):
        run_owner_command(tmp_path / name, "init", "bern")
        cards.append(run_owner_command(tmp_path / name, "card").split()[0])
    run_owner_command(home, "peers", "add", cards[0])
    pinned = run_owner_json(home, "peers", "list")
    assert pinned[0]["fingerprint"] in run_owner_command(tmp_path / "real", "card")
    assert "already pinned" in run_owner_command(home, "peers", "add", cards[1], ok=False)
    own_card = run_owner_command(home, "card").split()[0]
    assert "own name" in run_owner_command(home, "peers", "add", own_card, ok=False)
    assert "Skipped this site's own card" in run_owner_command(
        home, "peers", "add", own_card, cards[0]
    )
    assert "own name" in run_owner_command(
        tmp_path / "real", "peers", "add", own_card, *cards, ok=False
    )
    assert run_owner_json(home, "peers", "list") == pinned


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("min_poeple = 5", "Did you mean min_people?"),
        ("min_people = 0", "at least 1"),
        ('min_people = "ten"', "an integer"),
        ("min_people = true", "an integer"),
        ("min_people = ten", "line"),
    ],
)
def test_invalid_setting_is_reported(home, line, expected):
    path = home / SETTINGS
    path.write_text(path.read_text().replace("min_people = 10", line))
    output = run_owner_command(home, "invite", "ada", ok=False)
    assert expected in output and SETTINGS in output


def test_owner_guide_lists_every_setting_with_its_default():
    guide = (Path(__file__).parents[2] / "docs" / "owners.md").read_text()
    listed = dict(re.findall(r"(?m)^\| `(\w+)` \| ([^|]+) \|", guide))
    for setting in fields(Settings):
        assert setting.type is str or float(listed[setting.name]) == setting.default
        assert setting.name in listed


def test_version_option_needs_no_site(tmp_path):
    assert run_owner_command(tmp_path, "--version", "status") == f"datasite {version('datasite')}\n"


def iter_commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), {option for p in command.params for option in p.opts}


def test_commands_accept_home_json_and_yes_options():
    options = dict(iter_commands(typer.main.get_command(build_app())))
    assert [name for name, accepted in options.items() if "--home" not in accepted] == ["relay"]
    listings = [n for n in options if n.endswith(("list", "show", "output", "log", "status"))]
    assert listings and all("--json" in options[name] for name in listings)
    for name in ("data add", "data remove", "review", "requests approve", "researchers remove"):
        assert "--yes" in options[name]


@pytest.mark.parametrize(
    ("arguments", "slow_modules"),
    [(["--help"], {"numpy", "sqlalchemy", "grpc"}), (["requests", "list"], {"numpy", "alembic"})],
)
def test_lightweight_commands_avoid_slow_imports(home, arguments, slow_modules):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "DATASITE_HOME": str(home)}
    imported = set(
        re.findall(r"\| +(\w+)", run_command("datasite", *arguments, env=environment).stderr)
    )
    assert "typer" in imported and not imported & slow_modules
