"""The exceptions that reach-mq raises, and those that handlers raise.

`TaskError` carries a reply, so it is in `messages.py`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

CLOSED = "This task's client is closed. Follow it from an open one, with `client.task(task.id)`."

# Greedy up to the last `@`, because people leave `@` and `/` in passwords unescaped.
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}):(?:(?!://)\S){1,1024}@")
_QUERY_PASSWORD = re.compile(r"([?&]\w*password=)[^&\s\"\\]+")


def redact(text: str) -> str:
    """Hide the password of every URL in `text`."""
    if "://" not in text:
        return text
    return _QUERY_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1:***@", text))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, naming the nearest of `known`; empty if none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(name[:200], list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


class ReachError(Exception):
    """Something that reach-mq refused or could not do. `code` is for programs, `message` for people."""

    def __init__(
        self, code: str, message: str, *, task_id: str | None = None, idempotency_key: str | None = None
    ) -> None:
        self.code = code
        self.message = redact(message)
        self.task_id = task_id
        self.idempotency_key = idempotency_key
        super().__init__(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than `args` holds, which would break pickling.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class ConfigError(ReachError, ValueError):
    """Wrong use or configuration. Trying again cannot help."""

    def __init__(self, message: str, code: str = "invalid_config") -> None:
        super().__init__(code, message)


class Unavailable(ReachError):
    """The broker or the store is out of reach. Trying again may help."""

    def __init__(self, message: str, code: str = "unavailable", **task: str) -> None:
        super().__init__(code, message, **task)


class FileGone(ReachError):
    """The storage has no content for a file's reference."""

    def __init__(self, digest: str) -> None:
        super().__init__(
            "file_gone",
            f"The file {digest} is not in the storage. It has not been used for REACH_FILES_TTL, its sender "
            "has another REACH_FILES_URL, or your token was not given it. Send the file again.",
        )


def upgrade_needed(features: Iterable[str]) -> str:
    """The message for the code `upgrade_needed`."""
    return (
        f"{' and '.join(features).capitalize()} cannot be used while 0.1.0 processes may share this store. "
        "Upgrade all workers and gateways, and then run `reach store upgrade`."
    )


class Fail(Exception):
    """Raise in a handler for a business failure. It is final: never retried, never dead-lettered."""

    def __init__(self, code: str, message: str = "", details: dict[str, Any] | None = None) -> None:
        super().__init__(code, message, details)
        self.code = code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        # A subclass may never call our `__init__`, as when it is a dataclass.
        return f"{getattr(self, 'code', type(self).__name__)}: {getattr(self, 'message', '')}"


class Retry(Exception):
    """Raise in a handler to run again, after `after` seconds or the capability's backoff."""

    def __init__(self, after: float | None = None) -> None:
        super().__init__(after)
        self.after = after


class WaitTimeout(Fail):
    """No signal came within the `timeout` of a `ctx.wait`."""

    def __init__(self, name: str) -> None:
        super().__init__("wait_timeout", f"No signal `{name}` came in time.", {"wait": name})
        self.name, self.args = name, (name,)


class StepError(Exception):
    """A step raised something other than `Fail`. Left uncaught, it counts as that exception.

    `step`, `type` (the name of the exception's class) and `message` are the same on every run.
    """

    def __init__(self, step: str, type: str, message: str) -> None:
        super().__init__(step, type, message)
        self.step, self.type, self.message = step, type, message
        self._counts_as: BaseException | None = None

    def __str__(self) -> str:
        return f"The step `{self.step}` raised {self.type}: {self.message}".removesuffix(": ")


class Relayed(Exception):
    """Stands in for an exception of another process, or of an earlier run. Its class has the same name."""

    transient = False  # what the capability's policy said of the real one
