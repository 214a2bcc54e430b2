"""The gateway's HTTP transport reuses connections and fails as httpx's own does. Every server is on loopback."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import httpx
import pytest

from reach_mq.server.outbound import AllowList, Outbound
from tests.support import eventually, free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
HALF = OK[:-1]


@asynccontextmanager
async def serving(answer, *, keep_open):
    """Gives the port, and the server's end of each connection."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(answer)
                if not keep_open:
                    return

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], connections
        await eventually(lambda: all(each.is_closing() for each in connections))


def client(**options):
    return httpx.AsyncClient(transport=Outbound(AllowList("127.0.0.1")), **options)


async def test_a_connection_is_reused_only_for_the_name_that_it_was_made_for():
    async with serving(OK, keep_open=True) as (port, connections), client() as http:
        for host, made in [("localhost", 1), ("localhost", 1), ("127.0.0.1", 2)]:
            assert (await http.get(f"http://{host}:{port}/")).text == "ok"
            assert len(connections) == made


@pytest.mark.parametrize(
    ("answer", "keep_open", "kind"),
    [
        (b"not HTTP\r\n\r\n", False, httpx.RemoteProtocolError),
        (HALF, False, httpx.RemoteProtocolError),
        (b"", True, httpx.ReadTimeout),
        (HALF, True, httpx.ReadTimeout),
    ],
)
async def test_a_failure_before_or_in_the_body_is_an_httpx_error(answer, keep_open, kind):
    timeout = httpx.Timeout(30, read=0.05 if keep_open else 30)
    async with serving(answer, keep_open=keep_open) as (port, _), client(timeout=timeout) as http:
        with pytest.raises(kind):
            await http.get(f"http://127.0.0.1:{port}/")


@pytest.mark.parametrize(
    ("scheme", "kind"), [("http", httpx.ConnectError), ("ftp", httpx.UnsupportedProtocol)]
)
async def test_a_failure_to_connect_is_an_httpx_error(scheme, kind):
    async with client() as http:
        with pytest.raises(kind):
            await http.get(f"{scheme}://127.0.0.1:{free_port()}/")
