"""The site's settings: their defaults, validation and TOML serialisation."""

import difflib
import json
import math
import re
import textwrap
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from datasite.core.errors import DatasiteError

_ADDRESS = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
_DEVICE = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")


def _define_setting(default: Any, comment: str, minimum: float = 0) -> Any:
    return field(default=default, metadata={"comment": comment, "minimum": minimum})


@dataclass(frozen=True)
class Settings:
    address: str = _define_setting(
        "", "HOST:PORT that researchers connect to. Included in invites."
    )
    listen: str = _define_setting(
        "", "HOST:PORT that the daemon listens on. Restart it after a change."
    )
    relay: str = _define_setting(
        "",
        "HOST:PORT of a relay, for a site that allows no inbound port. The daemon connects to it "
        "and listens on no port, and invites contain this instead of `address`. Restart it after "
        "a change.",
    )
    min_sites: int = _define_setting(
        3, "Minimum number of sites in an aggregation. At least 3.", minimum=3
    )
    min_people: int = _define_setting(
        10, "Minimum number of people in a job's input data.", minimum=1
    )
    small_count: int = _define_setting(
        10,
        "Per-site counts of fewer people than this are withheld, and rarer values are left out "
        "of a dataset's description when it is added.",
    )
    approval_days: float = _define_setting(
        90.0, "Maximum lifetime of an approval. A request may specify a shorter one."
    )
    pending_requests: int = _define_setting(20, "Maximum pending requests per researcher.")
    daily_requests: int = _define_setting(1000, "Maximum submissions per researcher per day.")
    request_mb: float = _define_setting(4.0, "Maximum size of a request document. Capped at 4.")
    tensors_gb: float = _define_setting(
        2.0, "Maximum size of a round's inputs, and of its outputs."
    )
    job_seconds: float = _define_setting(3600.0, "Time limit of a job in one round.")
    job_memory_gb: float = _define_setting(
        8.0, "Maximum memory that a job may allocate, including its data."
    )
    job_scratch_gb: float = _define_setting(1.0, "Maximum size of a job's scratch directory.")
    job_threads: int = _define_setting(0, "CPU threads for each job. 0 uses every core.")
    device: str = _define_setting(
        "auto", "Where jobs compute: cpu, cuda, cuda:N, mps, or auto for CUDA, then MPS, then CPU."
    )
    max_workers: int = _define_setting(
        4, "Maximum number of concurrent workers. Other studies are queued.", minimum=1
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, minimum = getattr(self, setting.name), setting.metadata["minimum"]
            if setting.name == "device":
                if not _DEVICE.fullmatch(str(value)):
                    raise DatasiteError('device must be "auto", "cpu", "cuda", "cuda:N" or "mps".')
            elif setting.type is str:
                if value != "" or (setting.name != "relay" and not self.relay):
                    split_address(str(value))
            elif type(value) not in (int, setting.type) or not minimum <= value < 2**31:
                kind = "an integer" if setting.type is int else "a number"
                raise DatasiteError(f"{setting.name} must be {kind} of at least {minimum}.")

    @property
    def public_address(self) -> str:
        """The HOST:PORT that researchers connect to."""
        return self.relay or self.address

    def to_toml(self) -> str:
        blocks = ["# Site settings. Changes apply without a restart and do not revoke approvals."]
        for setting in fields(self):
            comment = textwrap.indent(textwrap.fill(setting.metadata["comment"], 78), "# ")
            blocks.append(f"{comment}\n{setting.name} = {json.dumps(getattr(self, setting.name))}")
        return "\n\n".join(blocks) + "\n"


def parse_settings(values: dict[str, Any]) -> Settings:
    known_names = [setting.name for setting in fields(Settings)]
    for name in values.keys() - known_names:
        [closest] = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0)
        raise DatasiteError(f"There is no setting {name!r}. Did you mean {closest}?")
    return Settings(**values)


def read_settings(path: Path) -> Settings:
    try:
        return parse_settings(tomllib.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError, DatasiteError) as error:
        raise DatasiteError(f"Cannot use {path}. Correct this and try again: {error}") from None


def gigabytes_to_bytes(gigabytes: float) -> int:
    return math.ceil(gigabytes * 2**30)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[2]) < 65536:
        raise DatasiteError(f"{address!r} is no address. Use HOST:PORT, such as localhost:7443.")
    return match[1], int(match[2])


def is_loopback(address: str) -> bool:
    return bool(_LOOPBACK.fullmatch(split_address(address)[0]))
