"""Diagnostics for `datasite doctor`: checks that a site can run on this machine."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from datasite.core.errors import DatasiteError
from datasite.core.settings import gigabytes_to_bytes, is_loopback, read_settings
from datasite.core.text import format_count, format_list, format_time
from datasite.operations import self_test, status
from datasite.store import audit_log, dataset_files, disk
from datasite.store.home import SETTINGS, Home, get_bind_error
from datasite.store.identity import read_identity, read_tls
from datasite.transport.certificates import format_fingerprint
from datasite.worker import WORKER_MODULE, sandbox
from datasite.worker.forkserver import ForkServer

OK, WARNING, FAILED = "ok", "warning", "failed"
NVIDIA_DRIVER = Path("/proc/driver/nvidia/gpus")
_SANDBOX_ADVICE = (
    "If a container or a service manager filters system calls, it must allow landlock_*, seccomp, "
    "capset and memfd_create."
)


@dataclass(frozen=True)
class Finding:
    check: str
    result: str
    finding: str
    remedy: str = ""


_CheckResult = tuple[str, str, str]  # result, finding and remedy


def run_checks(path: Path) -> Iterator[Finding]:
    """Yield a finding for each check of the home at `path`, continuing after failures."""
    try:
        home = Home(path)
    except DatasiteError as error:
        yield Finding("database", FAILED, *_split_error(error))
        return
    with home, contextlib.closing(ForkServer(WORKER_MODULE)) as server:
        checks: dict[str, Callable[[Home], _CheckResult]] = {
            "database": _check_database,
            "record": _check_audit_log,
            "identity": _check_identity,
            "certificate": _check_certificate,
            "settings": _check_settings,
            "disk": _check_disk,
            "port": _check_port,
            "confinement": partial(_check_sandbox, server=server),
            "gpu": partial(_check_gpu, server=server),
        }
        for name, check in checks.items():
            try:
                finding = Finding(name, *check(home))
            except DatasiteError as error:
                finding = Finding(name, FAILED, *_split_error(error))
            except OSError as error:
                finding = Finding(name, FAILED, f"{error}.", "Check the disk and its permissions.")
            yield finding
            if name == "settings" and finding.result == FAILED:
                return  # the rest depend on them


def _split_error(error: DatasiteError) -> tuple[str, str]:
    """Split an error message into its first sentence (the problem) and the rest (the remedy)."""
    finding, separator, remedy = str(error).partition(". ")
    return finding + separator.strip(), remedy


def _check_database(home: Home) -> _CheckResult:
    home.database.check()
    with home.read() as db:
        paths = dataset_files.get_referenced_paths(db).values()
    for path in paths:
        dataset_files.check_file(path)
    return OK, f"Every page of {home.database.path} and of each dataset is intact.", ""


def _check_audit_log(home: Home) -> _CheckResult:
    with home.read() as db:
        entry_count, _ = audit_log.verify_chain(db)
    return OK, f"It verifies: {format_count(entry_count, 'entry', 'entries')}.", ""


def _check_identity(home: Home) -> _CheckResult:
    identity = read_identity(home.path).public_key().public_bytes_raw()
    return OK, f"The fingerprint of {home.name} is {format_fingerprint(identity)}.", ""


def _check_certificate(home: Home) -> _CheckResult:
    certificate = read_tls(home.path)[1]
    start = certificate.not_valid_before_utc.timestamp()
    end, now = certificate.not_valid_after_utc.timestamp(), time.time()
    renew_advice = "Run `datasite renew`."
    if now < start:
        remedy = f"Check the clock. {renew_advice}"
        return FAILED, f"It is valid only from {format_time(start)}.", remedy
    if now >= end:
        return FAILED, f"It ended on {format_time(end)}.", renew_advice
    if end - now < status.RENEWAL_WARNING_DAYS * 86400:
        return WARNING, f"It ends on {format_time(end)}.", renew_advice
    return OK, f"It is valid until {format_time(end)}.", ""


def _check_settings(home: Home) -> _CheckResult:
    read_settings(home.path / SETTINGS)
    return OK, f"{home.path / SETTINGS} is valid.", ""


def _check_disk(home: Home) -> _CheckResult:
    free_bytes = shutil.disk_usage(home.path).free
    finding = f"{free_bytes / 2**30:,.1f} GB is free"
    home.check_writable()
    if free_bytes < gigabytes_to_bytes(home.settings.job_scratch_gb) + disk.MIN_FREE_BYTES:
        remedy = f"Free space on the disk of {home.path}, or lower job_scratch_gb in {SETTINGS}."
        return WARNING, f"{finding}, which one job could fill.", remedy
    return OK, f"{finding}.", ""


def _check_port(home: Home) -> _CheckResult:
    settings = home.settings
    state, problem = status.get_daemon_state(home)
    if state in (status.NOT_ANSWERING, status.RELAY_UNREACHABLE):
        return FAILED, f"The daemon is running, but is {state}.", problem
    if settings.relay:
        if state == status.SERVING:
            return OK, f"The daemon answers through the relay at {settings.relay}.", ""
        finding = f"The daemon is stopped, so the relay at {settings.relay} was not tried."
        return WARNING, finding, f"{problem} Then run this again."
    if state == status.STOPPED and (reason := get_bind_error(settings.listen)):
        remedy = f"Stop the program that uses that port, or change `listen` in {SETTINGS}."
        return FAILED, f"Nothing can listen on {settings.listen}: {reason}.", remedy
    finding = f"The daemon answers on {settings.listen}."
    if state == status.STOPPED:
        finding = f"The daemon is stopped, and {settings.listen} is free for it."
    if is_loopback(settings.listen):
        remedy = (
            f"For researchers elsewhere, set `address` and `listen`, or `relay`, in {SETTINGS}."
        )
        return WARNING, f"{finding} Only this machine can reach that.", remedy
    return OK, finding, ""


def _check_sandbox(home: Home, server: ForkServer) -> _CheckResult:
    if reason := sandbox.get_unavailable_reason():
        remedy = f"Until that is met, the site runs no researchers' code. {_SANDBOX_ADVICE}"
        return FAILED, f"Jobs cannot be confined: {reason}.", remedy
    for path in sandbox.get_readable_paths():
        if home.path.is_relative_to(path):
            return FAILED, f"Jobs can read everything under {path}.", "Move the home elsewhere."
    try:
        escapes = self_test.find_sandbox_escapes(home, server)
    except DatasiteError as error:
        return FAILED, str(error), f"Check the job_ limits in {SETTINGS}. {_SANDBOX_ADVICE}"
    if escapes:
        remedy = "Stop the daemon and approve nothing. Run the site on a stock Linux kernel."
        return FAILED, f"A test job could {format_list(escapes)}.", remedy
    return OK, "A test job was denied the keys, other files, the network and other processes.", ""


def _check_gpu(home: Home, server: ForkServer) -> _CheckResult:
    advice = "Check that `nvidia-smi` works here, and that the service or container is given a GPU."
    try:
        device = self_test.probe_device(home, server, confined=not sandbox.get_unavailable_reason())
    except DatasiteError as error:
        if home.settings.device in ("auto", "cpu") and not NVIDIA_DRIVER.exists():
            return FAILED, str(error), "No job can run. See the check of confinement."
        return FAILED, str(error), f'{advice} Or set device = "cpu" in {SETTINGS}.'
    if device.kind != "cpu":
        return OK, f"A test job computed on {device.name or device.kind}.", ""
    if home.settings.device == "cpu":
        return OK, "A test job computed on the CPU, as configured.", ""
    if NVIDIA_DRIVER.exists():
        remedy = advice if device.has_cuda else "Install a CUDA build of torch."
        return WARNING, "This machine has an NVIDIA driver, but jobs compute on the CPU.", remedy
    return OK, "There is no GPU. A test job computed on the CPU.", ""
