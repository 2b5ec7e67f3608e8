"""An event loop on a dedicated thread, so that the blocking API works inside Jupyter's loop."""

import asyncio
import concurrent.futures
import functools
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from researcher.errors import JobFailedError, StudyError, UnreachableError, make_no_answer_error

_GRACE_SECONDS = 2  # for the other sites to report, once one has failed


@functools.cache
def _get_loop(_pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()  # not uvloop, whose timers crash a program that is exiting
    threading.Thread(target=loop.run_forever, name="datasite", daemon=True).start()
    return loop


def run_blocking[T](
    coroutine: Coroutine[Any, Any, T], on_tick: Callable[[float], object] = float
) -> T:
    """Return the result of `coroutine`, calling `on_tick` with the elapsed seconds every second."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _get_loop(os.getpid()))
    try:
        for elapsed_seconds in itertools.count(1):
            if concurrent.futures.wait([future], timeout=1).done:
                break
            on_tick(elapsed_seconds)
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


async def gather_sites[T](calls: Mapping[str, Awaitable[T]]) -> dict[str, T]:
    """Await one call per site concurrently. If any fail, raise one error that names them all."""
    tasks = {site: asyncio.ensure_future(call) for site, call in calls.items()}
    if not tasks:
        return {}
    try:
        _, pending = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_EXCEPTION)
        if pending:
            await asyncio.wait(pending, timeout=_GRACE_SECONDS)
        errors = {s: error for s, t in tasks.items() if t.done() and (error := t.exception())}
    finally:
        for task in tasks.values():
            task.cancel()
    if errors:
        raise merge_errors(errors)
    return {site: task.result() for site, task in tasks.items()}


async def gather_outcomes[T](
    calls: Mapping[str, Awaitable[T]], timeout: float | None = None
) -> dict[str, T | DatasiteError]:
    """Return each site's response or error. No response within `timeout` seconds is an error."""

    async def get_outcome(site: str) -> T | DatasiteError:
        try:
            return await asyncio.wait_for(calls[site], timeout)
        except TimeoutError:
            return make_no_answer_error(site)
        except DatasiteError as error:
            return error

    return await gather_sites({site: get_outcome(site) for site in calls})


def merge_errors(errors: Mapping[str, BaseException]) -> BaseException:
    """Merge per-site errors into one, grouping the sites that have the same message."""
    sites_by_message = defaultdict(list)
    for site, error in errors.items():
        if not isinstance(error, DatasiteError):
            return error
        text = str(error)
        suffix = text.removeprefix(site) if text.startswith(site) else f": {text}"
        sites_by_message[suffix].append(site)
    message = "\n".join(format_list(sites) + text for text, sites in sites_by_message.items())
    permanent_errors = [e for e in errors.values() if not isinstance(e, UnreachableError)]
    if not permanent_errors:
        return UnreachableError(message)
    reasons = {e.reason if isinstance(e, JobFailedError) else -1 for e in permanent_errors}
    if len(reasons) > 1 or -1 in reasons:
        return StudyError(message)
    return JobFailedError(message, *reasons)
