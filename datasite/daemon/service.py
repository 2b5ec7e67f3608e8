"""The gRPC service. Each method authenticates its caller and delegates to one function."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator
from typing import Any

import grpc
from sqlalchemy import Connection

from datasite.core import errors
from datasite.core.logs import log
from datasite.daemon.health import SITE_SERVICE
from datasite.daemon.rounds import RoundHandler, Stream, expect_part
from datasite.policy import admission
from datasite.request.document import Request
from datasite.request.status import Status
from datasite.services import decisions, invites
from datasite.store import datasets, requests, researchers, schema
from datasite.store.disk import NO_SPACE_ERRORS
from datasite.store.home import Home
from datasite.store.requests import RequestRecord
from datasite.transport import UNAVAILABLE_PREFIX
from datasite_crypto import ProtocolError, sign_approval
from datasite_proto.v1 import site_pb2 as pb
from datasite_proto.v1.data_pb2 import Description
from datasite_proto.v1.site_pb2_grpc import SiteServicer, add_SiteServicer_to_server

_STATUS_CODES = {
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.InvalidMessageError: grpc.StatusCode.INVALID_ARGUMENT,
    ProtocolError: grpc.StatusCode.INVALID_ARGUMENT,
}
_MAX_REFUSAL_BYTES = 2500  # gRPC drops a status whose escaped text passes 8 KiB


class SiteService(SiteServicer):
    def __init__(self, home: Home, rounds: RoundHandler, code_refusal: str) -> None:
        self._home, self._rounds, self._code_refusal = home, rounds, code_refusal

    def add_to(self, server: grpc.aio.Server) -> None:
        add_SiteServicer_to_server(self, server)
        # Replace the generated handler, so that `round_messages` receives unparsed bytes.
        raw_handler: Any = grpc.stream_stream_rpc_method_handler(self.Round)
        server.add_registered_method_handlers(SITE_SERVICE, {"Round": raw_handler})

    async def Join(self, request: pb.JoinRequest, context: Stream) -> pb.Nothing:
        async with self._translate_errors(context):
            secret, token = request.secret, request.token
            name = await asyncio.to_thread(invites.redeem_invite, self._home, secret, token)
            log.info("%s joined", name)
            return pb.Nothing()

    async def ListDatasets(
        self, request: pb.Nothing, context: Stream
    ) -> AsyncIterator[Description]:
        async with self._translate_errors(context):
            with self._home.read() as db:
                identify_caller(db, context.invocation_metadata())
                all_datasets = [datasets.get_dataset(db, name) for name in datasets.list_names(db)]
        for dataset in all_datasets:
            yield dataset.description

    async def GetMock(self, request: pb.DatasetName, context: Stream) -> AsyncIterator[pb.Chunk]:
        async with self._translate_errors(context):
            with self._home.read() as db:
                identify_caller(db, context.invocation_metadata())
                columns = datasets.get_dataset(db, request.name).description.columns
                names = [column.field.name for column in columns]
                chunks = list(datasets.read_packed_columns(db, request.name, names, mock=True))
        for data in chunks:
            yield pb.Chunk(data=data)

    async def Submit(self, request: pb.Document, context: Stream) -> pb.RequestStatus:
        async with self._translate_errors(context):
            with self._home.read() as db:
                caller = identify_caller(db, context.invocation_metadata())
            parsed = await asyncio.to_thread(Request, request.data)
            self._check_can_run(parsed)
            record = await asyncio.to_thread(admission.admit_request, self._home, caller, parsed)
            log.info("%s sent request %s. Read it with `datasite review`.", caller, record.short_id)
            return _build_status(record)

    async def ListRequests(
        self, request: pb.Nothing, context: Stream
    ) -> AsyncIterator[pb.RequestStatus]:
        async with self._translate_errors(context):
            with self._home.read() as db:
                researcher = identify_caller(db, context.invocation_metadata())
                records = requests.select_requests(db, schema.requests.c.researcher == researcher)
        for record in records:
            yield _build_status(record)

    async def GetDocument(self, request: pb.RequestId, context: Stream) -> pb.Document:
        async with self._translate_errors(context):
            record = self._get_caller_request(request.id, context)
            with self._home.read() as db:
                return pb.Document(data=requests.load_document(db, record.id).document)

    async def GetStatus(self, request: pb.RequestId, context: Stream) -> pb.RequestStatus:
        async with self._translate_errors(context):
            record = self._get_caller_request(request.id, context)
            status = _build_status(record)
            if record.is_runnable:
                status.approval = sign_approval(self._home.identity, bytes.fromhex(record.id))
            return status

    async def Finish(self, request: pb.RequestId, context: Stream) -> pb.RequestStatus:
        async with self._translate_errors(context):
            record = self._get_caller_request(request.id, context)
            await asyncio.to_thread(decisions.finish_request, self._home, record.id)
            return _build_status(self._get_caller_request(request.id, context))

    async def Withdraw(self, request: pb.RequestId, context: Stream) -> pb.RequestStatus:
        async with self._translate_errors(context):
            record = self._get_caller_request(request.id, context)
            await asyncio.to_thread(decisions.end_request, self._home, record.id, Status.WITHDRAWN)
            return _build_status(self._get_caller_request(request.id, context))

    async def Round(self, request_iterator: object, context: Stream) -> None:  # type: ignore[override]
        async with self._translate_errors(context):
            while (message := await context.read()) is not grpc.aio.EOF:
                open_message = expect_part(message, "open")
                # Authenticate each round: the researcher may be removed while the stream is open.
                record = self._get_caller_request(open_message.id, context)
                await self._rounds.handle_round(context, record, open_message, self._check_can_run)

    def _get_caller_request(self, request_id: str, context: Stream) -> RequestRecord:
        """Authenticate the caller, and return their request with this ID."""
        with self._home.read() as db:
            researcher = identify_caller(db, context.invocation_metadata())
            return requests.get_request(db, request_id, researcher)

    def _check_can_run(self, request: Request) -> None:
        if request.plan:
            request.plan.check_supported()
        if self._code_refusal and (request.message.source or not request.plan):
            raise errors.RefusalError(self._code_refusal)

    @contextlib.asynccontextmanager
    async def _translate_errors(self, context: Stream) -> AsyncIterator[None]:
        """Map errors to gRPC statuses. Unexpected errors are only logged: they may contain data."""
        try:
            yield
        except grpc.aio.BaseError:  # the caller disconnected
            raise asyncio.CancelledError from None
        except Exception as error:
            code, details = self._describe_error(error)
            await context.abort(code, details.encode()[:_MAX_REFUSAL_BYTES].decode(errors="ignore"))

    def _describe_error(self, error: Exception) -> tuple[grpc.StatusCode, str]:
        if isinstance(error, errors.DiskError) or (
            isinstance(error, OSError) and error.errno in NO_SPACE_ERRORS
        ):
            error = self._rounds.readiness.report_disk_error(error)
        if isinstance(error, errors.UnavailableError):
            return grpc.StatusCode.UNAVAILABLE, f"{UNAVAILABLE_PREFIX}{error}"
        if isinstance(error, errors.RefusalError | ProtocolError):
            return _STATUS_CODES.get(type(error), grpc.StatusCode.FAILED_PRECONDITION), str(error)
        if isinstance(error, errors.DatasiteError | OSError):
            log.error("%s", error)
        else:
            stack = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s\n%s", type(error).__name__, stack)
        return grpc.StatusCode.INTERNAL, "it has a fault of its own. Ask its owner to read its log."


def identify_caller(db: Connection, metadata: Any) -> str:
    """Return the researcher whose token is in `metadata`, or raise AuthenticationError."""
    header = next((value for name, value in metadata or () if name == "authorization"), "")
    try:
        token = bytes.fromhex(str(header).removeprefix("Bearer "))
    except ValueError:
        token = b""
    return researchers.authenticate_token(db, token)


def _build_status(record: RequestRecord) -> pb.RequestStatus:
    return pb.RequestStatus(
        id=record.id,
        status=record.status,
        reason=record.reason,
        purpose=record.purpose,
        dataset=record.dataset,
        received=int(record.received),
        rounds=record.rounds,
        answered=record.answered,
        retries_left=record.retries_left,
    )
