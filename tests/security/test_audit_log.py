"""The audit log records every operation atomically, and verification detects tampering."""

import contextlib
import sqlite3

import pytest

from datasite import Contribution, DatasiteError
from datasite.store import audit_log
from datasite.store.home import DATABASE
from support.cluster import make_constant_table
from support.homes import run_sql
from support.owner import make_request, run_owner_command, run_owner_json, submit_raw


@pytest.fixture
def home(tmp_path):
    run_owner_command(tmp_path, "init", "zurich")
    for name in "wxyz":
        run_owner_command(tmp_path, "invite", name)
    return tmp_path


def dump_database(home):
    with contextlib.closing(sqlite3.connect(home / DATABASE)) as db:
        return list(db.iterdump())


def test_every_import_request_decision_and_round_is_recorded(federation):
    home = federation.homes["a"]
    earlier = run_owner_json(home, "log", "--verify")
    study = federation.approved(lambda data: Contribution(sum={"n": len(data)}), rounds=2)
    study.round()
    run_owner_command(home, "requests", "retries", study.id, 1)
    run_owner_command(home, "requests", "revoke", study.id, "--reason", "Enough")
    run_owner_command(home, "data", "remove", study.request.message.dataset, "--yes")
    entries = run_owner_json(home, "log")
    assert {"site created", "partners pinned", "researcher invited", "researcher joined"} <= {
        entry["event"] for entry in entries
    }
    new_entries = entries[earlier["entries"] :]
    study_events = [
        entry["event"] for entry in new_entries if entry["details"].get("request") == study.id
    ]
    assert (new_entries[0]["event"], new_entries[-1]["event"]) == (
        "dataset added",
        "dataset removed",
    )
    assert study_events == [
        "request received",
        "request approved",
        "round started",
        "round ended",
        "retries added",
        "request revoked",
    ]
    assert "The audit log is intact" in run_owner_command(home, "log", "--noted", earlier["hash"])


def test_operation_is_rolled_back_if_audit_logging_fails(federation, tmp_path, monkeypatch):
    home, dataset = federation.homes["a"], federation.add({"a": make_constant_table(x=1)})
    pending, approved = (
        submit_raw(federation, make_request(federation, dataset)).id for _ in range(2)
    )
    run_owner_command(home, "requests", "approve", approved, "--yes")
    make_constant_table(x=2).to_csv(tmp_path / "new.csv", index=False)
    run_owner_command(tmp_path / "other", "init", "other")
    card = run_owner_command(tmp_path / "other", "card").split()[0]
    append = audit_log.append_entry

    def append_then_fail(*arguments, **details):
        append(*arguments, **details)
        raise DatasiteError("injected failure")

    monkeypatch.setattr(audit_log, "append_entry", append_then_fail)
    before = dump_database(home)
    for command in (
        ["invite", "ada"],
        ["peers", "add", card],
        ["peers", "remove", "d"],
        ["researchers", "remove", "researcher", "--yes"],
        ["data", "add", dataset, tmp_path / "new.csv", "--yes"],
        ["data", "add", "fresh", tmp_path / "new.csv", "--yes"],
        ["data", "remove", dataset, "--yes"],
        ["requests", "approve", pending, "--yes"],
        ["requests", "deny", pending, "--reason", "No"],
        ["requests", "revoke", approved],
        ["requests", "retries", approved, 1],
    ):
        assert "injected failure" in run_owner_command(home, *command, ok=False)
    assert dump_database(home) == before


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("UPDATE record SET details = '{}' WHERE number = 3", "entry 3 was edited"),
        ("UPDATE record SET event = 'nothing' WHERE number = 5", "entry 5 was edited"),
        ("UPDATE record SET time = time + 1 WHERE number = 1", "entry 1 was edited"),
        ("UPDATE record SET hash = x'00' WHERE number = 2", "entry 2 was edited"),
        ("INSERT INTO record VALUES (6, 0, 'made up', '{}', '')", "entry 6 was edited"),
        ("DELETE FROM record WHERE number = 1", "entry 1 was removed"),
        ("DELETE FROM record WHERE number = 3", "entry 3 was removed"),
        ("DELETE FROM record WHERE number = 5", "entries after 4 were removed"),
        ("DELETE FROM record", "entries after 0 were removed"),
    ],
)
def test_verify_finds_an_edited_or_removed_entry(home, statement, expected):
    assert "5 entries" in run_owner_command(home, "log", "--verify")
    run_sql(home, statement)
    assert expected in run_owner_command(home, "log", "--verify", ok=False)


def test_later_entries_do_not_hide_truncation(home):
    run_sql(home, "DELETE FROM record WHERE number = 5")
    run_owner_command(home, "invite", "ada")
    assert "entry 5" in run_owner_command(home, "log", "--verify", ok=False)


def test_consistent_truncation_is_detected_only_with_a_noted_hash(home):
    noted_hash = run_owner_json(home, "log", "--verify")["hash"]
    run_sql(
        home,
        "DELETE FROM record WHERE number = 5",
        "UPDATE site SET record_head = (SELECT hash FROM record WHERE number = 4)",
    )
    assert "4 entries" in run_owner_command(home, "log", "--verify")
    assert "rewritten or cut" in run_owner_command(home, "log", "--noted", noted_hash, ok=False)
    assert "requires a full hash" in run_owner_command(
        home, "log", "--noted", noted_hash[:20], ok=False
    )


@pytest.mark.parametrize("change", ["details = 'x'", "details = '7'", "time = 'x'", "time = 1e99"])
def test_listing_reports_the_corrupt_entry(home, change):
    run_sql(home, f"UPDATE record SET {change} WHERE number = 2")
    assert "entry 2 was edited" in run_owner_command(home, "log", ok=False)
