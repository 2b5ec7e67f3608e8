"""The extracted source is self-contained, and behaves like the original function."""

import dataclasses
import enum
import functools
import importlib
import math
import runpy
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import sklearn.metrics
import torch.nn.functional as F
from numpy.linalg import norm as length

from researcher import StudyError
from researcher.client import jobs
from researcher.client.source import extract_source

RATE = 0.5
COLUMNS = ["age", "sex"]
TABLE = {"scale": np.array([1.0, 2.0]), "largest": math.inf, "apply": math.sqrt}
UNUSED_SECRET = "not for owners"
ITERATOR = iter([1])


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Options:
    epochs: int = 2
    colour: Colour = Colour.RED


OPTIONS = Options(epochs=7)


class Parent:
    factor = RATE

    def value(self):
        return self.factor


class Child(Parent):
    def value(self):
        return super().value() * 4


def double_result(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return 2 * function(*arguments)

    return wrapper


@double_result
def add_rate(x):
    return x + RATE


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


halve = lambda x: x / 2  # noqa: E731


def use_constants():
    return [name.upper() for name in COLUMNS], TABLE["scale"].sum(), TABLE["apply"](4), RATE


def use_classes():
    return Child().value(), OPTIONS.epochs, OPTIONS.colour.name


def use_helpers():
    return add_rate(1), fibonacci(10), halve(3)


def use_imports():
    accuracy = sklearn.metrics.accuracy_score([1], [1])
    return length([3, 4]), Counter("aa")["a"], accuracy, F.relu.__name__


def use_defaults(rate=RATE, *, columns=COLUMNS):
    return rate, columns


def make_closure(offset):
    def job():
        text = """two
        lines"""
        return offset + 1, text

    return job


UNSET = sentinel("UNSET")
NO_VALUE = UNSET
LIMITS = frozendict(low=0, high=UNSET, field=dataclasses.MISSING)


def use_new_builtins(limit=NO_VALUE):
    return (
        limit is LIMITS["high"],
        LIMITS["field"] is dataclasses.MISSING,
        type(LIMITS),
        repr(UNSET),
    )


class Point[T](NamedTuple):
    x: T
    y: T


def use_generics():
    return tuple(Point(1, 2))


JOBS = [
    use_constants,
    use_classes,
    use_helpers,
    use_imports,
    use_defaults,
    make_closure(41),
    use_new_builtins,
    use_generics,
]


@pytest.mark.parametrize("job", JOBS)
def test_extracted_source_is_self_contained_and_equivalent(job):
    source, module = extract_source(job=job), {"__name__": __name__}
    exec(source, module)
    assert module["job"]() == job()
    assert UNUSED_SECRET not in source


def test_unserializable_global_is_named_in_error():
    def job():
        return next(ITERATOR)

    with pytest.raises(StudyError, match="The job uses ITERATOR, a list_iterator"):
        extract_source(job=job)


def test_job_from_installed_package_includes_helpers(tmp_path, monkeypatch):
    (directory := tmp_path / "site-packages").mkdir()
    text = "from math import sqrt\ndef helper(): return sqrt(4)\ndef job(data): return helper()\n"
    (directory / "installed_study.py").write_text(text)
    monkeypatch.syspath_prepend(directory)
    *_, source = jobs.load_job(importlib.import_module("installed_study").job)
    assert "def helper" in source and "from math import sqrt" in source


def test_file_job_is_sent_verbatim(federation, tmp_path):
    text = "from datasite import *\n# A comment\ndef count(data):\n    return Contribution(sum=1)\n"
    (tmp_path / "job.py").write_text(text)
    study = federation.approved(f"{tmp_path}/job.py:count")
    assert (study.source, study.round().sum) == (text, 3)


LAZY_JOB = """
lazy import numpy as np
lazy import xml.dom.minidom
lazy import xml.sax.saxutils
lazy from statistics import fmean
lazy from no_such_package import Frame, helper
from typing import Annotated
from datasite import Contribution, Range

UNSET = sentinel("UNSET")
WEIGHTS = frozendict(a=2)

def job(data: Frame, scale: Annotated[float, Range(0, 9)], options, offset=UNSET):
    assert xml.dom.minidom.parseString("<a/>") and xml.sax.saxutils.escape("<") == "&lt;"
    total = fmean([1, 3]) * np.float64(scale) * WEIGHTS["a"] * options["b"] * (offset is UNSET)
    return Contribution(sum=frozendict(total=total))

def broken(data):
    return helper(data)
"""


@pytest.mark.parametrize("as_file", [False, True])
def test_job_can_use_lazy_imports_frozendict_and_sentinel(federation, tmp_path, as_file):
    (path := tmp_path / "job.py").write_text(LAZY_JOB)
    job = f"{path}:job" if as_file else runpy.run_path(path)["job"]
    study = federation.approved(job, example={"scale": 1.0, "options": frozendict(b=10)})
    assert study.round(scale=5.0).sum == {"total": 3 * 2 * 5 * 2 * 10}


def test_failing_lazy_import_is_named_in_error(tmp_path):
    (path := tmp_path / "job.py").write_text(LAZY_JOB)
    with pytest.raises(StudyError, match=r"uses helper, whose lazy import fails.*no_such_package"):
        extract_source(job=runpy.run_path(path)["broken"])
