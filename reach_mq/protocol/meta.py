"""Meta: the few strings that go with a task and its children, outside their params."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, Field
from pydantic_core import from_json, to_json

MAX_ENTRIES = 16
MAX_BYTES = 4096
#: The one key with a meaning of its own: an idempotency key belongs to one tenant.
TENANT = "tenant"
#: The field in which a dead letter's request names the keys that were taken out, so a replay knows of them.
HIDDEN = "hidden_meta"


def _within_limits(meta: dict[str, str]) -> dict[str, str]:
    if "" in meta:
        raise ValueError("a key is empty")
    size = sum(len(key.encode()) + len(value.encode()) for key, value in meta.items())
    if size > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes and the limit is {MAX_BYTES:,}; send larger data as params")
    return meta


Meta = Annotated[dict[str, str], Field(max_length=MAX_ENTRIES), AfterValidator(_within_limits)]


def is_private(key: str) -> bool:
    """Such a key is for a credential. Handlers get it, and nothing shows it."""
    return key.startswith("_")


def public(meta: Mapping[str, str] | None) -> dict[str, str] | None:
    return {key: value for key, value in (meta or {}).items() if not is_private(key)} or None


def private(meta: Mapping[str, str] | None) -> dict[str, str] | None:
    return {key: value for key, value in (meta or {}).items() if is_private(key)} or None


def tenant_of(meta: Mapping[str, str] | None) -> str | None:
    return meta.get(TENANT) if meta else None


def without_private_meta(body: bytes) -> bytes:
    """A request's message without its private meta."""
    if b'"meta"' not in body:
        return body
    with suppress(ValueError):
        data = from_json(body)
        meta = data.get("meta") if isinstance(data, dict) else None
        if isinstance(meta, dict) and (hidden := sorted(filter(is_private, meta))):
            data["meta"] = {key: value for key, value in meta.items() if key not in hidden}
            return to_json(data | {HIDDEN: hidden})
    return body
