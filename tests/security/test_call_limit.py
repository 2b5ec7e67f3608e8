"""Per-caller limits on concurrent gRPC calls."""

import contextlib

import grpc
import pytest

from datasite.daemon.call_limit import MAX_CONCURRENT_CALLS
from datasite_proto.v1 import site_pb2 as pb
from researcher import StudyError
from researcher.coordinator import event_loop
from support.cluster import wait_until
from support.faults import digit_job
from support.owner import join_new_researcher, run_owner_command


@contextlib.contextmanager
def hold_calls(federation, method, metadata):
    """Open more calls than site a allows, and send no message on them."""

    async def open_calls():
        open_call = federation.sites["a"].connection._get_channel().stream_stream(method)
        return [open_call(metadata=metadata) for _ in range(2 * MAX_CONCURRENT_CALLS)]

    async def cancel_calls():
        for call in calls:
            call.cancel()

    calls = event_loop.run_blocking(open_calls())
    try:
        # Another call that arrived among these would take a slot, and later leave it free.
        wait_until(lambda: sum(call.done() for call in calls) >= MAX_CONCURRENT_CALLS)
        yield
    finally:
        event_loop.run_blocking(cancel_calls())


def is_at_limit(federation, method, message, metadata=None):
    try:
        federation.call("a", method, message, metadata)
    except grpc.RpcError as error:
        return "too many calls" in error.details()
    return False


def get_timeout_error(study):
    with pytest.raises(StudyError, match="waits for") as raised:
        study.round(timeout=0.5)
    return str(raised.value)


@pytest.mark.parametrize("method", ["Round", "Submit"])
def test_a_researcher_at_the_limit_waits_and_others_are_served(federation, method):
    study = federation.approved(digit_job, retries=0)
    other_metadata = join_new_researcher(federation, f"beside {method}")
    federation.cluster.kill("a")  # ends the calls that earlier tests left open
    federation.cluster.start("a")
    study.wait_for_approval()
    with hold_calls(
        federation, f"/datasite.v1.Site/{method}", federation.sites["a"].connection.metadata
    ):
        wait_until(lambda: is_at_limit(federation, "ListRequests", pb.Nothing()))
        assert federation.call("a", "ListRequests", pb.Nothing(), other_metadata) == []
        # A refusal that overtakes the first write makes gRPC report a lost connection instead.
        wait_until(lambda: "waits for a (it has too many calls open)" in get_timeout_error(study))
    assert study.round().sum == 111


def test_callers_with_no_token_have_a_limit_that_is_not_a_researchers(federation):
    study = federation.approved(digit_job)
    with (
        hold_calls(federation, "/grpc.health.v1.Health/Check", ()),
        hold_calls(federation, "/datasite.v1.Site/Round", ()),
        hold_calls(federation, "/datasite.v1.Site/Join", ()),
    ):
        wait_until(lambda: is_at_limit(federation, "Join", pb.JoinRequest(), ()))
        assert "is serving" in run_owner_command(federation.homes["a"], "status")
        assert study.round().sum == 111
