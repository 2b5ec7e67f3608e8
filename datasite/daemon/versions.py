"""Rejects calls with a different wire version, and reports which side must upgrade."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from datasite import transport  # isort: split

import grpc

from datasite.core.logs import RateLimitedLog
from datasite.core.text import escape_text
from datasite.daemon.health import SITE_SERVICE


class VersionCheck(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._log = RateLimitedLog()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        service, _, method = handler_call_details.method.lstrip("/").partition("/")
        if service.partition(".")[0] != SITE_SERVICE.partition(".")[0]:
            return handler
        site_version = transport.WIRE_VERSION
        # The header is optional, for clients that are generated from the .proto files.
        metadata = dict(handler_call_details.invocation_metadata)
        header = metadata.get(transport.WIRE_HEADER, site_version)
        client_version = int(header) if re.fullmatch("[0-9]{1,9}", str(header)) else 0
        if client_version == site_version:
            if handler is None:  # gRPC returns UNIMPLEMENTED, which the client explains
                self._log.warn(
                    f"A researcher's newer Datasite called {escape_text(method[:40])}, which this "
                    "one lacks. Upgrade Datasite here."
                )
            return handler
        owner_advice, client_advice = "Upgrade Datasite here", "Ask its owner to upgrade Datasite"
        if client_version < site_version:
            owner_advice, client_advice = "They need to upgrade Datasite", "Upgrade your Datasite"
        self._log.warn(
            f"Refused a researcher with wire version {client_version}: "
            f"this site has {site_version}. {owner_advice}."
        )

        comparison = "newer" if client_version < site_version else "older"

        async def reject_call(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"its Datasite is {comparison} than yours "
                f"(wire version {site_version}, and yours is {client_version}). {client_advice}.",
            )

        # On the wire, every kind of call is a bidirectional stream.
        return grpc.stream_stream_rpc_method_handler(reject_call)
