"""The installed plans: from a plan's name and version to its spec, site steps and directory."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from datasite.core.errors import DatasiteError, InvalidMessageError
from datasite.plans.base import PlanSpec, UnsupportedSpec
lazy from datasite.data.frames import Data

# Each directory of `datasite.plans`, with its classes in `spec.py` and in `site.py`. The directory
# of the same name in `researcher.plans` holds the coordinator's side.
_PLANS = {
    "describe": ("DescribeSpec", "DescribeSite"),
    "evaluation": ("EvaluationSpec", "EvaluationSite"),
    "private_describe": ("PrivateDescribeSpec", "PrivateDescribeSite"),
    "private_training": ("PrivateTrainingSpec", "PrivateTrainingSite"),
    "regression": ("RegressionSpec", "RegressionSite"),
    "training": ("TrainingSpec", "TrainingSite"),
}


@dataclass(frozen=True)
class PlanEntry:
    """One version of one plan. Its site module, which may need torch, is imported on demand."""

    directory: str
    spec_type: type[PlanSpec]
    site_class_name: str

    @property
    def site_module(self) -> str:
        return f"datasite.plans.{self.directory}.site"


@functools.cache
def load_registry() -> Mapping[tuple[str, int], PlanEntry]:
    """Return each installed plan by its name and version."""
    registry = {}
    for directory, (spec_name, site_name) in _PLANS.items():
        spec_type = getattr(importlib.import_module(f"datasite.plans.{directory}.spec"), spec_name)
        key = spec_type.__struct_config__.tag, spec_type.VERSION
        registry[key] = PlanEntry(directory, spec_type, site_name)
    return registry


def get_entry(spec: PlanSpec) -> PlanEntry:
    spec.check_supported()
    if entry := load_registry().get((spec.name, spec.VERSION)):
        return entry
    raise DatasiteError(f"{spec.name} is not registered. Add it to datasite/plans/registry.py.")


def encode_spec(spec: PlanSpec) -> str:
    return msgspec.json.encode(spec).decode()


def decode_spec(text: str, version: int) -> PlanSpec:
    """Parse a request's plan. Return an UnsupportedSpec if its name or `version` is unknown."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        if entry := load_registry().get((msgspec.convert(fields.get("type"), str), version)):
            return msgspec.json.decode(text, type=entry.spec_type)
        return UnsupportedSpec(version, fields, person=str(fields.get("person", "")))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidMessageError(f"The plan is not valid: {str(error)[:300]}.") from None


def create_site(spec: PlanSpec, data: Data, custom_class: Any = None) -> object:
    """Return an object that holds `data`, with a method for each name in the spec's STEPS."""
    entry = get_entry(spec)
    site_type = getattr(importlib.import_module(entry.site_module), entry.site_class_name)
    return site_type(spec, data, custom_class) if spec.custom_model else site_type(spec, data)
