"""Task records, claims and operator settings."""

from __future__ import annotations

from pkgutil import resolve_name

from reach_mq.protocol.errors import ConfigError
from reach_mq.store.base import Store

SCHEMES = {
    "sqlite": "reach_mq.store.sqlite:SqliteStore",
    "memory": "reach_mq.store.sqlite:MemoryStore",
    "redis": "reach_mq.store.redis:RedisStore",
    "rediss": "reach_mq.store.redis:RedisStore",
}


def store_for(url: str, namespace: str, ttl: float) -> Store:
    """The store, not yet open. It keeps a record for `ttl` seconds after its task has ended."""
    scheme, separator, _ = url.partition("://")
    if not separator or scheme not in SCHEMES:
        raise ConfigError("REACH_STORE_URL must be sqlite:/// and a path, or a redis:// or rediss:// URL.")
    try:
        store: Store = resolve_name(SCHEMES[scheme])(url, namespace, ttl)
    except ModuleNotFoundError as error:
        raise ConfigError(f"This store needs an extra: pip install 'reach-mq[{error.name}]'.") from None
    return store
