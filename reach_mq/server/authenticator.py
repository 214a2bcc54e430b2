"""Turns a token or a session's cookie into a visitor. The store has the last word, so all gateways agree."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import math
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from reach_mq.admin import tokens
from reach_mq.admin.tokens import Token
from reach_mq.background import Batcher, retry_while_unavailable
from reach_mq.client.broker import BrokerBackend
from reach_mq.protocol.errors import ReachError, Unavailable
from reach_mq.protocol.spaces import MARK
from reach_mq.server.visitor import Visitor

SESSION_COOKIE = "reach_session"
SESSION_SECONDS = 12 * 3600
FRESH = 1.0  # the tokens are read again when they are older than this many seconds
STALE = 4.0  # a response that is under way pauses for a new reading when they are older than this
STORE_PATIENCE = 3.0


class Revoked(ReachError):
    def __init__(self) -> None:
        super().__init__("unauthorized", "This token has been revoked.")


class _Session(NamedTuple):
    expires: str
    id: str
    token_name: str
    signature: str


class Authenticator:
    def __init__(self, backend: BrokerBackend) -> None:
        self._backend, self._fabric = backend, backend.fabric
        master = backend.fabric.settings.api_token
        self._master = master.get_secret_value().strip() if master else None
        self._tokens: dict[str, Token] = {}  # by hash
        self._signed_out: Collection[str] = ()
        self._signed_out_here: dict[str, int] = {}  # with when each expires
        self._read_at = -math.inf
        self._reading: Batcher[None, None] = Batcher(self._read, most=10_000)
        self._under_way: dict[asyncio.Timeout, str] = {}  # each request of a named token, with its hash

    async def by_secret(self, secret: str) -> Visitor | None:
        """Raises `Unavailable` if only the store could tell."""
        secret = secret.strip()
        if self._master is not None and _same(secret, self._master):
            return Visitor(self._backend)
        if not tokens.is_named_token(secret):
            return None
        hashed = tokens.hash_of(secret)
        if hashed not in self._tokens or time.monotonic() > self._read_at + FRESH:
            await self.read()
        return Visitor(self._backend, self._tokens[hashed]) if hashed in self._tokens else None

    async def by_cookie(self, cookie: str, *, only_reads: bool) -> Visitor | None:
        if not (session := self._signed(cookie)):
            return None
        try:
            await self.read()
        except Unavailable:
            # During an outage, the console is where its operators look.
            if session.token_name or not only_reads:
                raise
        if session.id in self._signed_out or session.id in self._signed_out_here:
            return None
        if not session.token_name:
            return Visitor(self._backend)
        # The id begins with a part of the hash, so a later token of the same name inherits no session.
        named = (token for token in self._tokens.values() if token.name == session.token_name)
        return next((Visitor(self._backend, t) for t in named if session.id.startswith(t.hash[:16])), None)

    def new_cookie(self, token: Token | None) -> str:
        session_id = (token.hash[:16] if token else "") + secrets.token_hex(16)
        fields = str(int(time.time() + SESSION_SECONDS)), session_id, token.name if token else ""
        return MARK.join([*fields, self._signature(*fields)])

    async def sign_out(self, cookie: str) -> bool:
        """False if the store is away. Other gateways then learn of it when that is back."""
        if not (session := self._signed(cookie)):
            return True
        self._signed_out_here = {
            key: until for key, until in self._signed_out_here.items() if until > time.time()
        }
        self._signed_out_here[session.id] = int(session.expires)
        saving = self._fabric.background.spawn(retry_while_unavailable(lambda: self._save_sign_out(session)))
        await asyncio.wait([saving], timeout=STORE_PATIENCE)
        return saving.done()

    async def _save_sign_out(self, session: _Session) -> None:
        store = await self._fabric.store()
        await store.put("signed_out", session.id, int(session.expires))
        for session_id, expires in (await store.entries("signed_out")).items():
            if expires < time.time() - SESSION_SECONDS:  # with room for gateways whose clocks are behind
                await store.put("signed_out", session_id, None)

    @asynccontextmanager
    async def until_revoked(self, token: Token) -> AsyncIterator[None]:
        """A stream or a long wait must not outlast its token."""
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._under_way[limit] = token.hash
                yield
        except TimeoutError:
            if limit.expired():
                raise Revoked from None
            raise
        finally:
            self._under_way.pop(limit, None)

    async def recheck_token(self, token: Token) -> None:
        """Call this before more of a response is sent. It waits while the store is away, so an outage fails no call."""
        if time.monotonic() > self._read_at + STALE:
            await retry_while_unavailable(self.read)
        if token.hash not in self._tokens:
            await asyncio.Future()  # `end_revoked_requests` ends it

    async def end_revoked_requests(self) -> None:
        if self._under_way:
            await self.read()
        for limit in [limit for limit, hashed in self._under_way.items() if hashed not in self._tokens]:
            del self._under_way[limit]
            limit.reschedule(0)

    async def read(self) -> None:
        await self._reading.ask(None)

    async def _read(self, asked: list[None]) -> list[None]:
        began = time.monotonic()
        try:
            async with asyncio.timeout(STORE_PATIENCE):
                store = await self._fabric.store()
                found, signed_out = await asyncio.gather(tokens.stored(store), store.entries("signed_out"))
        except (ReachError, TimeoutError):
            # Nobody has been let in yet, so the message names no address.
            raise Unavailable("The store is out of reach, so the gateway cannot check who you are.") from None
        self._tokens = {token.hash: token for token in found}
        self._signed_out, self._read_at = signed_out, began
        return asked

    def _signed(self, cookie: str) -> _Session | None:
        if self._master is None or len(fields := cookie.split(MARK)) != len(_Session._fields):
            return None
        session = _Session(*fields)
        is_ours = _same(session.signature, self._signature(*fields[:-1]))
        return session if is_ours and int(session.expires) > time.time() else None

    def _signature(self, *fields: str) -> str:
        """By REACH_API_TOKEN, so it holds on every gateway, and on none once that is changed."""
        message = MARK.join(["console", self._fabric.settings.namespace, *fields]).encode(errors="replace")
        return hmac.new((self._master or "").encode(), message, "sha256").hexdigest()


def _same(one: str, other: str) -> bool:
    """Digests are compared, so that the time taken tells neither a secret's text nor its length."""
    return hmac.compare_digest(
        *(hashlib.sha256(text.encode(errors="replace")).digest() for text in (one, other))
    )
