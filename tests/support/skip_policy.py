"""A pytest plugin: with --fail-on-skip, only tests marked `gpu` may be skipped."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail on any skip but the GPU's")


def _fail_if_skipped(report, node):
    if report.skipped and node.config.option.fail_on_skip and not node.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"--fail-on-skip allows only GPU tests to skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector)
