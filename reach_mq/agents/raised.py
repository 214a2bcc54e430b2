"""An exception as plain data, which can leave its process or its run, and the stand-in that is made from that."""

from __future__ import annotations

import functools
import traceback
from dataclasses import dataclass
from typing import Any, Literal

from reach_mq.agents.policy import Policy
from reach_mq.agents.reports import business_error, printable, retry_seconds, ungrouped
from reach_mq.agents.results import BadResult
from reach_mq.protocol.errors import Fail, FileGone, Relayed, Retry
from reach_mq.protocol.messages import TaskError

LONGEST_TEXT = 4000


class ChildTraceback(Exception):
    """Its text is the traceback in the child process. As the cause of a stand-in, it is logged with that."""


@dataclass(frozen=True)
class Raised:
    """All that the worker reads of an exception."""

    kind: Literal["fail", "bad_result", "retry", "other"]
    name: str
    arguments: tuple[Any, ...]
    traceback: str = ""
    transient: bool = False
    cause: Raised | None = None

    @classmethod
    def by_handler(cls, error: BaseException, policy: Policy) -> Raised:
        error = ungrouped(error, policy)
        name = type(error).__name__
        if isinstance(error, Fail | TaskError):
            info = business_error(error)
            return cls("fail", name, (info.code, info.message, info.details))
        if isinstance(error, BadResult | FileGone):  # The worker treats the two alike.
            return cls("bad_result", name, (error.code, error.message), _traceback(error))
        if isinstance(error, Retry):
            cause = None if error.__cause__ is None else cls.of(error.__cause__)
            return cls("retry", name, (retry_seconds(getattr(error, "after", None)),), cause=cause)
        return cls.of(error, transient=policy.is_transient(error))

    @classmethod
    def of(cls, error: BaseException, *, transient: bool = False) -> Raised:
        text = printable(error, LONGEST_TEXT)
        return cls("other", type(error).__name__, (text,), _traceback(error), transient)

    def stand_in(self) -> Exception:
        base = {"fail": Fail, "bad_result": BadResult, "retry": Retry, "other": Relayed}[self.kind]
        error = _class_named(self.name, base)(*self.arguments)
        if isinstance(error, Relayed):
            error.transient = self.transient
        if self.cause:
            error.__cause__ = self.cause.stand_in()
        elif self.traceback:
            error.__cause__ = ChildTraceback(f"\n{self.traceback}")
        return error


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


@functools.lru_cache(256)
def _class_named(name: str, base: type[Exception]) -> type[Exception]:
    # A traceback prints the class's module before its name, unless that is `builtins`.
    return type(name, (base,), {"__module__": "builtins"})
