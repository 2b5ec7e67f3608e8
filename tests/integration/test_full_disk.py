"""A site on a real file system that fills up: a tmpfs of 100 MiB."""

import contextlib
import json
import resource
import shutil
import subprocess

import numpy as np
import pytest

import researcher
from researcher import Describe, Privacy, StudyError
from support.cluster import ClusterFixture, make_constant_table
from support.faults import digit_job, get_round_attempts
from support.homes import copy_format_1_home
from support.owner import find_files_containing, read_column, run_owner_command, run_owner_json
from support.patients import make_patients, partition_rows

MIB = 2**20


@contextlib.contextmanager
def mount_tmpfs(directory, size="100m"):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the permission to mount a tmpfs")
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextlib.contextmanager
def fill_disk(directory, free_bytes=0):
    filler = directory / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(directory).free - free_bytes))
    try:
        yield
    finally:
        filler.unlink()


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    with mount_tmpfs(tmp_path / "disk") as directory:
        yield directory


@pytest.fixture(scope="module")
def small_federation(tmp_path_factory):
    """A cluster whose site a has its home on a tmpfs."""
    with researcher.local_cluster(
        {site: make_constant_table(x=0) for site in "abc"}, "unused"
    ) as cluster:
        cluster.kill("a")
        copy = shutil.copytree(cluster.homes["a"], tmp_path_factory.mktemp("copy") / "a")
        with mount_tmpfs(cluster.homes["a"]) as home:
            shutil.copytree(copy, home, dirs_exist_ok=True)
            cluster.start("a")
            yield ClusterFixture(cluster)


def add_random_data(home, npz_path, size_mib, ok=True):
    np.savez(npz_path, x=np.random.default_rng(0).random((size_mib * 128, 1024)))
    return run_owner_command(home, "data", "add", "scans", npz_path, "--yes", ok=ok)


def test_a_study_waits_for_a_site_with_a_full_disk_and_spends_nothing(small_federation):
    federation, plan = small_federation, Describe(["age"], privacy=Privacy(1))
    study = federation.approved(plan, partition_rows(make_patients(600)), retries=0)
    with fill_disk(federation.homes["a"]):
        for _ in range(4):
            with pytest.raises(StudyError, match=r"waits for a \(its disk is full"):
                study.run(progress=False, timeout=0.5)
        status = json.loads(run_owner_command(federation.homes["a"], "status", "--json", ok=False))
        assert status["daemon"] == "unable to write" and "Free some space" in status["problem"]
        run_owner_command(federation.homes["a"], "status", "--local")
        for site in "abc":
            budget = run_owner_json(
                federation.homes[site], "data", "budget", study.request.message.dataset
            )
            assert (
                not get_round_attempts(federation, site, study) and budget["spent"]["epsilon"] == 0
            )
    assert study.run(progress=False).privacy.epsilon == 1
    run_owner_command(federation.homes["a"], "status")


def test_a_disk_that_fills_between_rounds_costs_no_retry(small_federation):
    study = small_federation.approved(digit_job, rounds=2, retries=0)
    study.round()
    with fill_disk(small_federation.homes["a"]), pytest.raises(StudyError, match="disk is full"):
        study.round(timeout=0.5)
    assert study.round().sum == 111


def test_a_write_fault_that_free_space_does_not_show_costs_at_most_one_retry(small_federation):
    """A limit on the size of files stands in for a quota."""
    study, pid = (
        small_federation.approved(digit_job, rounds=2, retries=1),
        small_federation.cluster.pid("a"),
    )
    study.round()
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        for _ in range(4):
            with pytest.raises(StudyError, match="disk is full"):
                study.round(timeout=0.5)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    assert study.round().sum == 111


def test_a_study_waits_for_a_site_with_invalid_settings_and_spends_nothing(federation):
    study = federation.approved(digit_job, retries=0)
    with (
        federation.settings("a", job_seconds="long"),
        pytest.raises(StudyError, match="settings are"),
    ):
        study.round(timeout=0.5)
    assert study.round().sum == 111


def test_a_full_disk_at_the_researcher_spends_nothing(federation, small_disk):
    study = federation.approved(
        Describe(["age"], privacy=Privacy(1)), partition_rows(make_patients(600)), retries=0
    )
    home = shutil.copytree(
        federation.cluster.researcher_home / "sites", small_disk / "home/sites"
    ).parent
    with researcher.connect(home) as sites:
        with fill_disk(small_disk), pytest.raises(StudyError, match="Cannot write the checkpoint"):
            sites.study(study.id).run(progress=False)
        assert not get_round_attempts(federation, "a", study)
        assert sites.study(study.id).run(progress=False).privacy.epsilon == 1


def test_a_large_import_leaves_a_working_site(small_federation, tmp_path):
    home = small_federation.homes["a"]
    assert "Added" in add_random_data(home, tmp_path / "scans.npz", 67)
    assert small_federation.approved(digit_job).round().sum == 111
    run_owner_command(home, "status")
    run_owner_command(home, "data", "remove", "scans", "--yes")
    assert shutil.disk_usage(home).free > 90 * MIB


def test_an_import_that_would_fill_the_disk_is_refused_beforehand(small_disk, tmp_path):
    run_owner_command(home := small_disk / "home", "init", "zurich")
    add_random_data(home, tmp_path / "scans.npz", 1)
    free_bytes = shutil.disk_usage(home).free
    assert "The import needs" in add_random_data(home, tmp_path / "scans.npz", 90, ok=False)
    assert shutil.disk_usage(home).free == free_bytes
    assert len(read_column(home, "scans", "x")) == 128


def test_removing_data_needs_no_free_space_and_frees_it(small_disk, tmp_path):
    run_owner_command(home := small_disk / "home", "init", "zurich")
    add_random_data(home, tmp_path / "scans.npz", 30)
    with fill_disk(small_disk):
        assert "rounds need" in run_owner_command(home, "status", ok=False)
        assert shutil.disk_usage(home).free == 0  # `status` has refilled the reserve
        assert "Removed scans" in run_owner_command(home, "data", "remove", "scans", "--yes")
        assert shutil.disk_usage(home).free >= 30 * MIB


def test_an_owner_can_revoke_on_a_full_disk(small_federation):
    study = small_federation.approved(digit_job)
    with fill_disk(small_federation.homes["a"]):
        run_owner_command(small_federation.homes["a"], "requests", "revoke", study.id)
        assert study.status()["a"].status == "revoked"


def test_an_upgrade_that_does_not_fit_changes_nothing(small_disk):
    home = copy_format_1_home(small_disk)
    with fill_disk(small_disk, free_bytes=40 * 1024):
        assert "Its upgrade to format 3 needs" in run_owner_command(home, "data", "list", ok=False)
    assert read_column(home, "heart", "age") == list(range(40, 64))
    assert len(find_files_containing(home, np.arange(40, 64).tobytes())) == 1
