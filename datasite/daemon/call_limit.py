"""Limits concurrent calls, each of which can hold a message of 16 MiB in memory.

Each researcher has a limit of their own. Callers with no valid token share one for each method, so
they cannot use up a researcher's.
"""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from datasite import transport  # isort: split

import grpc

from datasite.core.errors import AuthenticationError, DatasiteError
from datasite.core.logs import RateLimitedLog
from datasite.daemon.service import identify_caller
from datasite.store.home import Home

MAX_CONCURRENT_CALLS = 64
_PUBLIC_METHODS = ("/datasite.v1.Site/Join", "/grpc.health.v1.Health/")
_READ_TIMEOUT_SECONDS, _ANONYMOUS_READ_TIMEOUT_SECONDS = 120, 10

type _Context = grpc.aio.ServicerContext[Any, Any]


class CallLimit(grpc.aio.ServerInterceptor):
    def __init__(self, home: Home) -> None:
        self._home, self._log = home, RateLimitedLog()
        self._open_calls: Counter[str] = Counter()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None

        async def handle_call(requests: object, context: _Context) -> None:
            caller, timeout = await self._identify_call(handler_call_details.method, context)
            if self._open_calls[caller] >= MAX_CONCURRENT_CALLS:
                self._log.warn(f"Refused a call: {caller} has {MAX_CONCURRENT_CALLS} open.")
                await context.abort(
                    grpc.StatusCode.UNAVAILABLE,
                    f"{transport.UNAVAILABLE_PREFIX}it has too many calls open. Its limit is "
                    f"{MAX_CONCURRENT_CALLS} for each caller. Try again when some have ended.",
                )
            self._open_calls[caller] += 1
            try:
                await _run_handler(handler, requests, context, timeout)
            finally:
                self._open_calls[caller] -= 1

        # As a stream, a call is counted before gRPC reads its message.
        return grpc.stream_stream_rpc_method_handler(
            handle_call, handler.request_deserializer, handler.response_serializer
        )

    async def _identify_call(self, method: str, context: _Context) -> tuple[str, float]:
        """Return the name that the call counts under, and the timeout for its request message."""
        if not method.startswith(_PUBLIC_METHODS):
            try:
                with self._home.read() as db:
                    return identify_caller(db, context.invocation_metadata()), _READ_TIMEOUT_SECONDS
            except AuthenticationError as error:
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
            except DatasiteError:  # the handler gets the same error, and reports it
                pass
        return method, _ANONYMOUS_READ_TIMEOUT_SECONDS


async def _run_handler(handler: Any, requests: object, context: _Context, timeout: float) -> None:
    """Run a stream-stream, unary-stream or unary-unary handler on a bidirectional stream."""
    if handler.request_streaming:
        await handler.stream_stream(requests, context)
        return
    try:
        request = await asyncio.wait_for(context.read(), timeout)
    except TimeoutError:
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, f"no message in {timeout} s.")
    if request is grpc.aio.EOF:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message.")
    if not handler.response_streaming:
        await context.write(await handler.unary_unary(request, context))
    elif inspect.isasyncgen(responses := handler.unary_stream(request, context)):
        async for response in responses:
            await context.write(response)
    else:
        await responses
