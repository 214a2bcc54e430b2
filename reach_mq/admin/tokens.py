"""Named tokens for the gateway. The store has only their hashes."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal

from pydantic import Field, ValidationError

from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.codec import explain
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.messages import Model, utc_now
from reach_mq.protocol.meta import Meta, is_private
from reach_mq.protocol.names import check_patterns, check_step_name, is_capability, is_pattern, matches
from reach_mq.store.base import Store

Role = Literal["caller", "viewer", "operator"]
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,49}")
_SECRET = re.compile(r"reach_[0-9a-f]{64}")


class TokenInfo(Model):
    name: str
    role: str = Field(description="One that this version does not know may do nothing.")
    allow: list[str]
    signal: list[str]
    signal_any: list[str]
    meta: Meta = Field(repr=False)
    created_at: datetime


class Token(TokenInfo):
    hash: str = Field(repr=False)

    def allows(self, capability: str) -> bool:
        return any(matches(pattern, capability) for pattern in self.allow)

    def may_signal(self, capability: str, name: str, space: str | None) -> bool:
        """`capability` and `space` are those of the task that waits."""
        grants = [*self.signal_any, *(self.signal if space == self.name else ())]
        pairs = (grant.split(":", 1) for grant in grants)
        return any(matches(pattern, capability) and matches(wanted, name) for pattern, wanted in pairs)

    def shown(self) -> TokenInfo:
        meta = {key: "***" if is_private(key) else value for key, value in self.meta.items()}
        return TokenInfo.model_construct(**self.model_dump(exclude={"hash", "meta"}), meta=meta)


def is_named_token(secret: str) -> bool:
    """By its form alone."""
    return _SECRET.fullmatch(secret) is not None


def hash_of(secret: str) -> str:
    """It is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


async def create(
    fabric: FabricConnection,
    name: str,
    *,
    role: Role = "caller",
    allow: Sequence[str] = (),
    signal: Sequence[str] = (),
    signal_any: Sequence[str] = (),
    meta: Mapping[str, str] | None = None,
) -> str:
    """Gives the secret, which nothing can show again."""
    _check(name, role, allow, [*signal, *signal_any])
    secret = f"reach_{secrets.token_hex(32)}"
    grants = {"allow": allow, "signal": signal, "signal_any": signal_any, "meta": meta or {}}
    try:
        token = Token(name=name, role=role, **grants, created_at=utc_now(), hash=hash_of(secret))
    except ValidationError as error:
        raise ConfigError(f"Wrong option: {explain(error)}.") from None
    store = await fabric.store()
    await store.require_upgrade("tokens")
    if (await store.put_new("tokens", name, token.model_dump(mode="json")))["hash"] != token.hash:
        raise ConfigError(
            f"There is a token `{name}`. To replace it, run `reach token revoke {name}` first.", "name_taken"
        )
    await store.sync()
    return secret


async def listed(fabric: FabricConnection) -> list[TokenInfo]:
    return [token.shown() for token in await stored(await fabric.store())]


async def revoke(fabric: FabricConnection, name: str) -> None:
    """Its tasks run on, and its space stays for the next token of that name."""
    store = await fabric.store()
    if name not in (known := await store.entries("tokens")):
        hint = did_you_mean(name, known) or " `reach token list` shows what there is."
        # Someone who has only a leaked secret at hand will try that, and it must not be printed.
        shown = "with a secret for its name" if is_named_token(name) else f"`{name:.60}`"
        raise ReachError("token_not_found", f"No token {shown}.{hint}")
    await store.put("tokens", name, None)
    await store.sync()


async def stored(store: Store) -> list[Token]:
    return [Token.model_validate(fields) for _, fields in sorted((await store.entries("tokens")).items())]


def _check(name: str, role: Role, allow: Sequence[str], signals: Sequence[str]) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{name!r:.80} is not a token's name. Use 1 to 50 ASCII letters, digits and `_.-`, as in `billing`."
        )
    if role != "caller" and (allow or signals):
        raise ConfigError(
            f"--allow, --signal and --signal-any narrow only a caller. The role {role} sees all."
        )
    check_patterns("--allow", allow)
    for grant in signals:
        pattern, _, wait = grant.partition(":")
        if not wait or not (is_capability(pattern) or is_pattern(pattern)):
            raise ConfigError(
                f"A signal is granted as CAPABILITY:NAME, as in `refund:approval`, not `{grant:.100}`."
            )
        check_step_name(wait, "a signal")
