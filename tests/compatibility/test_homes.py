"""Homes written by earlier releases still open, and newer formats are rejected unmodified."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest

from datasite.data.columns import unpack_columns
from datasite.store import datasets
from datasite.store.home import DATABASE, SETTINGS, Home, find_free_address
from datasite.transport.codec import decode_code, encode_code
from datasite_proto.v1.site_pb2 import Invite, Nothing
from researcher import connect
from researcher.client import credentials, study_records
from researcher.coordinator import event_loop
from support.homes import (
    FORMAT_1,
    FORMAT_1_CREATION_TIME,
    copy_format_1_home,
    run_sql,
    snapshot_directory,
)
from support.owner import read_column, run_owner_command, run_owner_json

APPROVED, PENDING = "b8ecbefd", "a45d22de"
LAST_HASH = "6efdd373ca76da7f752257fbc95229d90ad6e8a858fe5391619b0caae00b1b7f"
SET_NEWER_FORMAT = "UPDATE alembic_version SET version_num = '999'"


def test_format_1_home_opens_with_all_its_contents(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: FORMAT_1_CREATION_TIME)
    home = copy_format_1_home(tmp_path)
    assert "4590-9fd1-a0fb-9e17-a7ca-299d" in run_owner_command(home, "card")
    assert run_owner_json(home, "peers", "list") == [
        {"name": "bern", "fingerprint": "bd23-a752-1d01-2c71-58e3-1fbe"},
        {"name": "geneva", "fingerprint": "1bb2-0568-6b29-216f-7aa9-782e"},
    ]
    assert [r["name"] for r in run_owner_json(home, "researchers", "list")] == ["researcher"]
    with Home(home) as site, site.read() as db:
        chunks = datasets.read_packed_columns(db, "heart", ["age", "ward", "weight"], mock=False)
        age, ward, weight = unpack_columns(b"".join(chunks))
    assert age.values.tolist() == list(range(40, 64))
    assert [ward.labels[code] for code in ward.values] == ["east", "west"] * 12
    np.testing.assert_array_equal(weight.values, [np.nan, 60.5, 70.25] * 8)
    assert "east" in run_owner_command(home, "data", "show", "heart")

    statuses = {r["id"][:8]: r["status"] for r in run_owner_json(home, "requests", "list")}
    assert statuses == {APPROVED: "approved", PENDING: "pending"}
    assert 'int(data["age"].sum())' in run_owner_command(home, "requests", "show", APPROVED)
    rounds = run_owner_json(home, "requests", "output", APPROVED)
    assert [(r["outcome"], r["output"]) for r in rounds] == [("answered", "rows 24\n")] * 2
    assert "2 of 5 rounds" in run_owner_command(home, "status", ok=False)
    run_owner_command(home, "requests", "approve", PENDING, "--yes")
    run_owner_command(home, "log", "--noted", LAST_HASH)


def test_format_3_homes_open_without_a_running_site(tmp_path):
    homes = shutil.copytree(FORMAT_1.with_name("home-3"), tmp_path / "homes")
    ages = np.arange(40, 64)
    assert read_column(homes / "site", "heart", "age") == ages.tolist()
    [request] = run_owner_json(homes / "site", "requests", "list")
    assert request["status"] == "finished"
    last_hash = "e752bdd00c8e100aa8fbb070933bdabbb5049aa458cbe5651d1d8988e237e629"
    run_owner_command(homes / "site", "log", "--noted", last_hash)
    [record] = study_records.load_all(homes / "researcher")
    assert (record.id, record.finished) == (request["id"], True)
    with connect(homes / "researcher") as sites:
        coefficients = sites.study(record.id).run(progress=False).table["coef"]
    pressures = 100 + 2 * np.arange(24) + np.arange(24) % 5
    np.testing.assert_allclose(coefficients, np.polyfit(ages, pressures, 1)[::-1])


def test_format_1_researcher_credentials_still_connect(tmp_path):
    home, address = copy_format_1_home(tmp_path), find_free_address()
    saved = json.loads((FORMAT_1 / "researcher/sites/zurich.json").read_text())
    invite = decode_code(Invite, saved["site"])
    (home / SETTINGS).write_text((home / SETTINGS).read_text().replace(invite.address, address))
    invite.address = address  # the old port may be taken on this machine
    (tmp_path / "sites").mkdir()
    (tmp_path / "sites/zurich.json").write_text(json.dumps(saved | {"site": encode_code(invite)}))
    serve_command = [sys.executable, "-m", "datasite", "serve", "--home", home]
    with subprocess.Popen(serve_command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("is serving" in line for line in daemon.stderr)
            [connection] = credentials.load_connections(tmp_path)
            statuses = event_loop.run_blocking(connection.call_streaming("ListRequests", Nothing()))
            event_loop.run_blocking(connection.close())
        finally:
            daemon.terminate()
    assert [(r.id[:8], r.answered) for r in statuses] == [(APPROVED, [2]), (PENDING, [0])]


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
@pytest.mark.parametrize("command", ["serve", "status", "doctor", "renew", "log", "backup x"])
def test_newer_home_is_rejected_unmodified(tmp_path, journal, command):
    home = copy_format_1_home(tmp_path)
    run_sql(home, SET_NEWER_FORMAT, f"PRAGMA journal_mode = {journal}")
    before = snapshot_directory(home)
    output = run_owner_command(home, *command.split(), ok=False)
    assert "format 999, from a newer Datasite" in output and "Upgrade Datasite" in output
    assert snapshot_directory(home) == before


def test_rejecting_a_newer_home_preserves_its_write_ahead_log(tmp_path):
    home = copy_format_1_home(tmp_path)
    with contextlib.closing(sqlite3.connect(home / DATABASE, isolation_level=None)) as db:
        db.execute(SET_NEWER_FORMAT)
        crashed = shutil.copytree(home, tmp_path / "crashed")
    files = [crashed / DATABASE, crashed / f"{DATABASE}-wal"]
    before = [file.read_bytes() for file in files]
    assert "Upgrade Datasite" in run_owner_command(crashed, "log", ok=False)
    assert [file.read_bytes() for file in files] == before


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a file's owner requires root")
def test_root_creates_no_files_in_another_users_home(tmp_path):
    home = copy_format_1_home(tmp_path)
    os.chown(home / DATABASE, 10001, 10001)
    before = snapshot_directory(home)
    assert "sudo -u '#10001'" in run_owner_command(home, "status", ok=False)
    assert snapshot_directory(home) == before
