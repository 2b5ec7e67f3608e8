"""A TLS connection to one site, whose certificate is pinned or endorsed by the site's identity."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any

from datasite import transport  # isort: split

import grpc
from cryptography import x509

from datasite.core.errors import InvalidMessageError
from datasite.core.text import escape_text, format_time
from datasite.transport import certificates
from datasite.transport.relay import protocol, streams
from datasite_proto.v1.site_pb2 import Invite
from datasite_proto.v1.site_pb2_grpc import SiteStub
from researcher.errors import NotAtSiteError, StudyError, UnreachableError

RESPONSE_TIMEOUT_SECONDS = 120
_ROUND_METHOD = "/datasite.v1.Site/Round"
_MAX_LISTING_BYTES = 2**30
_DISCONNECT_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
# gRPC reports a connection lost during a write or a stream with these details and other codes.
_DISCONNECT_DETAILS = ("Internal error from Core", "Stream removed", "Received RST_STREAM")


class CertificateRenewedError(UnreachableError):
    """The call did not reach the site, whose new certificate is now pinned."""


class Connection:
    """The gRPC channel to one site. Use it only on the loop of `event_loop`."""

    def __init__(
        self, invite: Invite, token: bytes, save_invite: Callable[[Invite], None] | None = None
    ) -> None:
        self.invite, self._save_invite = invite, save_invite
        self.name = invite.site.name
        self.metadata = (
            ("authorization", f"Bearer {token.hex()}"),
            (transport.WIRE_HEADER, str(transport.WIRE_VERSION)),
        )
        self._channel: grpc.aio.Channel | None = None
        self._gateway: tuple[str, asyncio.Task[None]] | None = None

    def _get_channel(self) -> grpc.aio.Channel:
        if self._channel is None:
            pinned_certificate = ssl.DER_cert_to_PEM_cert(self.invite.certificate).encode()
            target, options = self._get_target()
            credentials = grpc.ssl_channel_credentials(pinned_certificate)
            self._channel = grpc.aio.secure_channel(target, credentials, options)
            self._stub = SiteStub(self._channel)
        return self._channel

    @property
    def stub(self) -> SiteStub:
        self._get_channel()
        return self._stub

    def open_round_stream(self) -> Any:
        """Open a Round stream of serialised messages, as `round_messages` encodes them."""
        method: Any = self._get_channel().stream_stream(_ROUND_METHOD)
        return method(metadata=self.metadata)

    def _get_target(self) -> tuple[str, transport.Options]:
        address = self.invite.address
        if not self.invite.relayed:
            return transport.get_direct_target(address)
        if streams.get_proxy(address):  # gRPC supports one proxy, and the relay takes that role
            self._gateway = self._gateway or streams.start_gateway(address)
            address = self._gateway[0]
        return transport.get_relayed_target(address, self.invite.site.identity)

    async def call_unary(self, method: str, message: Any, subject: str = "") -> Any:
        async def invoke() -> Any:
            call = getattr(self.stub, method)
            return await call(message, metadata=self.metadata, timeout=RESPONSE_TIMEOUT_SECONDS)

        return await self._retry_after_renewal(invoke, subject)

    async def call_streaming(self, method: str, message: Any) -> list[Any]:
        async def collect_replies() -> list[Any]:
            replies, byte_count = [], 0
            call = getattr(self.stub, method)
            timeout = 10 * RESPONSE_TIMEOUT_SECONDS
            async for reply in call(message, metadata=self.metadata, timeout=timeout):
                replies.append(reply)
                if (byte_count := byte_count + reply.ByteSize() + 100) > _MAX_LISTING_BYTES:
                    raise InvalidMessageError(
                        f"{self.name} sent over 1 GiB for a listing. Tell its owner."
                    )
            return replies

        return await self._retry_after_renewal(collect_replies, "")

    async def _retry_after_renewal[T](self, call: Callable[[], Awaitable[T]], subject: str) -> T:
        async def attempt() -> T:
            try:
                return await call()
            except grpc.aio.AioRpcError as error:
                raise await self.translate_error(error, subject) from None

        with contextlib.suppress(CertificateRenewedError):
            return await attempt()
        return await attempt()

    async def translate_error(self, error: grpc.aio.AioRpcError, subject: str) -> StudyError:
        """Convert a gRPC error to a StudyError. `subject` names what the site refused."""
        details = escape_text(error.details() or "")
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            details = (
                "its Datasite is older than yours, and lacks this call. Ask its owner to "
                "upgrade Datasite."
            )
        if details.startswith(transport.UNAVAILABLE_PREFIX):
            reason = details.removeprefix(transport.UNAVAILABLE_PREFIX)
            cause = reason.partition(".")[0]
            return UnreachableError(f"{self.name} is unavailable: {reason}", cause)
        if error.code() not in _DISCONNECT_CODES and not details.startswith(_DISCONNECT_DETAILS):
            error_type = NotAtSiteError if error.code() is grpc.StatusCode.NOT_FOUND else StudyError
            return error_type(f"{self.name} refused{subject and ' ' + subject}: {details}")
        self._channel = None  # a new channel reconnects immediately, without gRPC's backoff
        if "CERTIFICATE_VERIFY_FAILED" not in details:
            return self._make_unreachable_error(self._get_connection_advice(details))
        if problem := await self._update_pinned_certificate():
            return self._make_unreachable_error(problem)
        return CertificateRenewedError(f"{self.name} has renewed its certificate. Try again.")

    def _make_unreachable_error(self, advice: str) -> UnreachableError:
        route = "through the relay at" if self.invite.relayed else "at"
        message = f"{self.name} cannot be reached {route} {self.invite.address}. {advice}"
        return UnreachableError(message)

    def _get_connection_advice(self, details: str) -> str:
        """Return the remedy for a failed connection, given the `details` of its gRPC error."""
        daemon_advice = "Check that its daemon is running (`datasite serve`), then try again."
        if not self.invite.relayed:
            return daemon_advice
        if "response code 502" in details:
            return f"The relay is up, but the site is not connected to it. {daemon_advice}"
        if "response code 503" in details:
            return "The relay is full. Try again, or tell its operator."
        return "Check that the relay and the site's daemon are running, then try again."

    async def _update_pinned_certificate(self) -> str:
        """Pin the site's current certificate and return "", or return why it is not trusted."""
        try:
            data = await self._fetch_certificate()
            certificate = x509.load_der_x509_certificate(data)
        except (*streams.CONNECTION_ERRORS, *certificates.PARSE_ERRORS):
            return "It presented a different certificate, then stopped responding. Try again."
        identity = self.invite.site.identity
        pinned_certificate = x509.load_der_x509_certificate(self.invite.certificate)
        if certificate != pinned_certificate:  # a concurrent call may have pinned it already
            edition = certificates.get_edition(certificate, identity)
            if not edition:
                return (
                    "The server presents a different certificate, which this site has not signed. "
                    "Ask its owner to check the address and run `datasite renew`, or for a new "
                    "invite."
                )
            if edition <= certificates.get_edition(pinned_certificate, identity):
                return (
                    "The server presents a certificate that the site has since replaced. Ask "
                    "its owner to check the address and run `datasite renew`."
                )
        not_before = certificate.not_valid_before_utc.timestamp()
        not_after = certificate.not_valid_after_utc.timestamp()
        if not not_before <= time.time() <= not_after:
            is_expired = not_before < time.time()
            validity = "expired on" if is_expired else "is not valid until"
            date = format_time(not_after if is_expired else not_before)
            return (
                f"Its certificate {validity} {date}. Check your clock, or ask its owner to run "
                "`datasite renew`."
            )
        self.invite.certificate, self._channel = data, None
        if self._save_invite:
            self._save_invite(self.invite)
        return ""

    async def _fetch_certificate(self) -> bytes:
        """Return the server's unverified certificate from a TLS handshake. No data is sent."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        async with streams.open_stream(self.invite.address) as stream:
            if self.invite.relayed:
                hostname = protocol.get_site_hostname(self.invite.site.identity)
                await streams.open_tunnel(stream, hostname)
            timeout = protocol.HANDSHAKE_TIMEOUT_SECONDS
            await stream.writer.start_tls(context, ssl_handshake_timeout=timeout)
            return stream.writer.get_extra_info("ssl_object").getpeercert(binary_form=True) or b""

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if self._gateway:
            self._gateway[1].cancel()
            self._gateway = None
        if channel:
            await channel.close()
