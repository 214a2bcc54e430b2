"""A TCP proxy on loopback that fails the way networks do."""

import asyncio
import math
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.ports import free_port


class Proxy:
    """`with Proxy(broker.url) as proxy:` gives `proxy.url`, the same URL by way of the proxy.

    It has a thread of its own, so it works beside blocking tests and blocked event loops.
    """

    def __init__(self, url):
        target = urlsplit(url)
        self.port = free_port()
        credentials, at, _ = target.netloc.rpartition("@")
        self.url = target._replace(netloc=f"{credentials}{at}127.0.0.1:{self.port}").geturl()
        self.accepted = 0
        self._target_port = target.port
        self._server = None
        self._allowance = math.inf
        self._relays = set()
        self._flowing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.resume()

    @property
    def connections(self):
        return len(self._relays)

    @property
    def silent(self):
        return not self._flowing.is_set()

    def cut(self):
        """Drop every open connection. New ones are accepted."""
        self._run(self._cut())

    def lead_to(self, port):
        """Where new connections go. Open ones stay."""
        self._target_port = port

    def silence(self):
        """Pass nothing on, not even a close, on old connections and new. `resume` delivers what was held."""
        self._run(self._silence())

    def silence_after(self, size):
        """Fall silent once this many more bytes have come by, in either direction."""
        self._allowance = size

    def refuse(self):
        """Drop every open connection and refuse new ones."""
        self._run(self._refuse())

    def resume(self):
        """Undo `silence` and `refuse`."""
        self._run(self._resume())

    def close(self):
        if not self._loop.is_closed():
            self.refuse()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut(self):
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _silence(self):
        self._flowing.clear()

    async def _refuse(self):
        if self._server:
            self._server.close()
            self._server = None
        await self._cut()

    async def _resume(self):
        self._server = self._server or await asyncio.start_server(self._accept, "127.0.0.1", self.port)
        self._flowing.set()

    def _accept(self, reader, writer):
        if self._server is None:  # accepted just before `refuse`
            writer.transport.abort()
            return
        self.accepted += 1
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        relay.add_done_callback(lambda _: writer.transport.abort() if relay.cancelled() else writer.close())

    async def _relay(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            try:
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
            finally:
                far_writer.transport.abort()

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                self._allowance -= len(data)
                if self._allowance < 0:
                    self._allowance = math.inf
                    self._flowing.clear()
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        writer.close()
