"""Status, backup, restore and the daemon's log, while studies run."""

import base64
import contextlib
import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import researcher
from datasite import Contribution
from datasite.cluster.daemons import LOG
from datasite.store.home import DATABASE
from datasite.transport.codec import decode_code
from datasite_proto.v1 import site_pb2 as pb
from support.cluster import make_constant_table
from support.owner import run_owner_command, run_owner_json


def count_rows(data):
    return Contribution(sum=len(data))


def test_status_shows_what_is_waiting_and_what_is_running(isolated_cluster):
    running, waiting = (
        isolated_cluster.approved(count_rows, rounds=3),
        isolated_cluster.submit(count_rows),
    )
    running.round()
    status = run_owner_json(isolated_cluster.homes["a"], "status")
    assert status["daemon"] == "serving" and "unused" in status["datasets"]
    assert status["address"] == isolated_cluster.sites["a"].connection.invite.address
    assert [request["id"] for request in status["pending"]] == [waiting.id]
    assert [(r["id"], r["answered"], r["rounds"]) for r in status["running"]] == [
        (running.id, 1, 3)
    ]
    output = run_owner_command(isolated_cluster.homes["a"], "status")
    assert "a is serving" in output and "1 of 3 rounds" in output and "datasite review" in output
    isolated_cluster.cluster.kill("a")
    assert "a is stopped" in run_owner_command(isolated_cluster.homes["a"], "status", ok=False)
    isolated_cluster.cluster.start("a")


def test_a_backup_made_while_rounds_run_is_of_one_moment(isolated_cluster, tmp_path):
    study, observed = isolated_cluster.approved(count_rows, rounds=60), []
    with ThreadPoolExecutor() as pool:
        totals = pool.submit(lambda: [study.round().sum for _ in range(60)])
        while not totals.done() or not observed:
            run_owner_command(isolated_cluster.homes["a"], "backup", tmp_path / "a.zip")
            with zipfile.ZipFile(tmp_path / "a.zip") as archive:
                copy = archive.extract(DATABASE, tmp_path)
            with contextlib.closing(sqlite3.connect(copy)) as db:
                [counts] = db.execute(
                    "SELECT json_extract(started, '$[0]'),"
                    " (SELECT count(*) FROM rounds WHERE request = id),"
                    " (SELECT count(*) FROM record WHERE event = 'round started'"
                    "  AND json_extract(details, '$.request') = id)"
                    " FROM requests WHERE id = ?",
                    [study.id],
                )
            observed.append(counts)
    assert totals.result() == [36] * 60
    assert all(len(set(counts)) == 1 for counts in observed)


def test_a_restored_site_answers_no_round_twice_and_keeps_its_researchers(
    isolated_cluster, tmp_path
):
    home, study = isolated_cluster.homes["a"], isolated_cluster.approved(count_rows, rounds=3)
    run_owner_command(home, "backup", tmp_path / "a.zip")
    run_owner_command(home, "renew")
    isolated_cluster.cluster.kill("a")
    isolated_cluster.cluster.start("a")
    study.status()  # pins the later certificate
    study.round()  # spent after the backup
    isolated_cluster.cluster.kill("a")
    home.rename(tmp_path / "lost")
    run_owner_command(home, "restore", tmp_path / "a.zip")
    isolated_cluster.cluster.start("a")
    with pytest.raises(researcher.StudyError, match="restored from a backup"):
        study.round()
    assert isolated_cluster.approved(count_rows).round().sum == 36


def test_the_daemons_log_holds_no_data_and_no_secret(isolated_cluster):
    def leaking_job(data, how: int):
        row = data.iloc[0].to_dict()
        print(row, flush=True)
        if "Quixley" in str(row):  # never in the mock
            if how == 0:
                raise type(row["surname"], (Exception,), {})(row)
            if how == 1:
                import os

                os.write(2, str(row).encode())
                os.abort()
            return Contribution(sum={row["surname"]: row["code"]})
        return Contribution(sum=1)

    home, table = (
        isolated_cluster.homes["a"],
        make_constant_table(surname="Quixley", code=73_519_846),
    )
    table.loc[1:, "code"] = 5
    for how in range(3):
        study = isolated_cluster.approved(
            leaking_job, dict.fromkeys("abc", table), example={"how": how}
        )
        with pytest.raises(researcher.StudyError):
            study.round(how=how)
        outputs = [
            run_owner_command(isolated_cluster.homes[site], "requests", "output", study.id)
            for site in "abc"
        ]
        assert "73519846" in "".join(outputs)

    code = run_owner_command(home, "invite", "ada").split()[0]
    secret, token = decode_code(pb.Invite, code).secret, b"a token of exactly 32 bytes, yes"
    isolated_cluster.call("a", "Join", pb.JoinRequest(secret=secret, token=token))
    invalid_metadata = b"another token that nobody knows!"
    for method, message, bearer in (
        ("Join", pb.JoinRequest(secret=secret, token=invalid_metadata), token),
        ("ListRequests", pb.Nothing(), invalid_metadata),
        ("Submit", pb.Document(data=token), token),
    ):
        with pytest.raises(grpc.RpcError):
            isolated_cluster.call(
                "a", method, message, (("authorization", f"Bearer {bearer.hex()}"),)
            )

    logs = "".join((isolated_cluster.homes[site] / LOG).read_text() for site in "abc")
    assert "ada joined" in logs and "raised an exception" in logs and "crashed" in logs
    private = [
        "Quixley",
        "73519846",
        code[-40:],
        isolated_cluster.sites["a"].connection.metadata[0][1].split()[1],
    ]
    for data in (secret, token, invalid_metadata):
        private += [data.hex(), repr(data)[2:-1], base64.b64encode(data).decode()]
    for key in home.glob("*.key"):
        private += key.read_text().split("\n")[1:-2]
    assert [text for text in private if text in logs] == []
