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
    "postgresql": "reach_mq.store.postgres.store:PostgresStore",
    "postgres": "reach_mq.store.postgres.store:PostgresStore",
}
EXTRAS = {"psycopg": "postgres"}  # where it is not named after the package


def store_for(url: str, namespace: str, ttl: float) -> Store:
    """The store, not yet open. It keeps a record for `ttl` seconds after its task has ended."""
    scheme, separator, _ = url.partition("://")
    if scheme.startswith("postgresql+"):  # as SQLAlchemy writes it
        return store_for(f"postgresql://{url.partition('://')[2]}", namespace, ttl)
    if not separator or scheme not in SCHEMES:
        raise ConfigError(
            "REACH_STORE_URL must be sqlite:/// and a path, or a redis://, rediss:// or postgresql:// URL."
        )
    try:
        store: Store = resolve_name(SCHEMES[scheme])(url, namespace, ttl)
    except ModuleNotFoundError as error:
        extra = EXTRAS.get(error.name or "", error.name)
        raise ConfigError(f"This store needs an extra: pip install 'reach-mq[{extra}]'.") from None
    return store
