"""The gateway's only way out. It connects to the very address that it has checked."""

from __future__ import annotations

import re
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

import httpcore
import httpx

from reach_mq.background import in_our_thread
from reach_mq.protocol.errors import ReachError

Address = IPv4Address | IPv6Address

LOOPBACK = "127.0.0.0/8, ::1"
CONNECT_TIMEOUT = 5  # for each address, so that a dead one leaves time for the next
_NAME = re.compile(r"(\*\.)?([a-z0-9_-]+\.)*[a-z_][a-z0-9_-]*")
# The first that matches is raised, so each general kind comes after its special cases.
_HTTPX_ERRORS: dict[type[Exception], type[httpx.TransportError]] = {
    httpcore.ConnectTimeout: httpx.ConnectTimeout,
    httpcore.ReadTimeout: httpx.ReadTimeout,
    httpcore.WriteTimeout: httpx.WriteTimeout,
    httpcore.PoolTimeout: httpx.PoolTimeout,
    httpcore.TimeoutException: httpx.TimeoutException,
    httpcore.ConnectError: httpx.ConnectError,
    httpcore.ReadError: httpx.ReadError,
    httpcore.WriteError: httpx.WriteError,
    httpcore.NetworkError: httpx.NetworkError,
    httpcore.LocalProtocolError: httpx.LocalProtocolError,
    httpcore.RemoteProtocolError: httpx.RemoteProtocolError,
    httpcore.ProtocolError: httpx.ProtocolError,
    httpcore.UnsupportedProtocol: httpx.UnsupportedProtocol,
}


class AllowList:
    """Names, `*.domain` patterns, addresses and networks."""

    def __init__(self, text: str) -> None:
        self._names: list[str] = []
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in text.lower().replace(",", " ").split():
            if _NAME.fullmatch(name := entry.removesuffix(".")):
                self._names.append(name)
                continue
            try:
                self._networks.append(ip_network(entry))
            except ValueError:
                raise ValueError(
                    f"`{entry:.80}` is not a name or a network. Write a list such as "
                    "`hooks.example.com, *.internal, 10.0.0.0/8`, without scheme or port"
                ) from None

    async def addresses(self, host: str) -> list[str]:
        """Where `host` may be reached. Raises code `forbidden`, or `OSError` if it has no address."""
        named = self._names_it(host)
        found = await _resolve(host) if named or self._networks else []
        if allowed := [str(address) for address in found if self._allows(address, host, named)]:
            return allowed
        raise _forbidden(host, f" ({found[0]})" if found and str(found[0]) != host else "")

    async def check(self, url: httpx.URL) -> None:
        """An early answer for whoever hands us a URL. Each connection is checked again."""
        host = url.raw_host.decode()
        try:
            await self.addresses(host)
        except OSError:
            if not self._names_it(host):
                raise _forbidden(host, ", which has no address") from None

    def _names_it(self, host: str) -> bool:
        host = host.lower().removesuffix(".")
        return any(host.endswith(name[1:]) if name[0] == "*" else host == name for name in self._names)

    def _allows(self, address: Address, host: str, named: bool) -> bool:
        if address.is_unspecified:  # it reaches this machine, under no address of its own
            return False
        if any(address in network for network in self._networks):
            return True
        if address.is_loopback:  # whoever runs a listed name's DNS must not get to point it at us
            return named and host.lower() == "localhost"
        return named and not address.is_link_local


def _forbidden(host: str, note: str) -> ReachError:
    return ReachError(
        "forbidden", f"The gateway may not call `{host:.200}`{note}. Add it to REACH_OUTBOUND_ALLOW."
    )


async def _resolve(host: str) -> list[Address]:
    with suppress(ValueError):
        return [_address(host)]
    # As bytes, which httpx has already encoded: a `str` would be encoded again, and could fail there.
    found = await in_our_thread(socket.getaddrinfo, host.encode(), None, 0, socket.SOCK_STREAM)
    return [_address(str(entry[4][0])) for entry in found]


def _address(text: str) -> Address:
    address = ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


class _CheckedNetwork(httpcore.AsyncNetworkBackend):
    def __init__(self, allowed: AllowList) -> None:
        self._allowed, self._network = allowed, httpcore.AnyIOBackend()

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore.AsyncNetworkStream:
        try:
            addresses = await self._allowed.addresses(host)
        except OSError as error:
            raise httpcore.ConnectError(str(error)) from None
        for address in addresses:
            try:
                return await self._network.connect_tcp(address, port, CONNECT_TIMEOUT)
            except (httpcore.ConnectError, httpcore.ConnectTimeout) as error:
                reason = str(error) or "timed out"
        raise httpcore.ConnectError(reason)


class Outbound(httpx.AsyncBaseTransport):
    """It follows no redirect and uses no proxy. httpx's own transport has no option for the network backend.

    The pool sees the URL's name and never the address. So TLS verifies that name, and a connection is reused
    only for the name that it was checked for.
    """

    def __init__(self, allowed: AllowList) -> None:
        self._connections = httpcore.AsyncConnectionPool(
            ssl_context=httpx.create_ssl_context(),
            max_connections=None,  # each capability's `concurrency` bounds them
            max_keepalive_connections=100,
            keepalive_expiry=2,
            network_backend=_CheckedNetwork(allowed),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        url = request.url
        outgoing = httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.stream,
            extensions=request.extensions,
        )
        with _as_httpx_errors():
            response = await self._connections.handle_async_request(outgoing)
        return httpx.Response(
            response.status, headers=response.headers, stream=_Body(response), extensions=response.extensions
        )

    async def aclose(self) -> None:
        with _as_httpx_errors():
            await self._connections.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for httpcore_kind, httpx_kind in _HTTPX_ERRORS.items():
            if isinstance(error, httpcore_kind):
                raise httpx_kind(str(error)) from error
        raise
