"""A model's errors keep their classes across the journal, since Pydantic AI falls back or compacts by them."""

from __future__ import annotations

from pydantic_ai import exceptions

from reach_mq.agents.reports import COUNTS_AS
from reach_mq.protocol.errors import Fail, Retry

KNOWN = (exceptions.AgentRunError, exceptions.UserError)
_TRANSIENT = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
    exceptions.ModelRequestTimeout,
    exceptions.ModelEmptyResponseError,
    exceptions.ModelInvalidResponseError,
)
_NAMES = ("model_name", "provider_error_code", "provider_error_type")
LONGEST_WAIT, LONGEST_TEXT = 86_400, 2000


class ModelFailed(Fail):
    """Only what a step records. The agent gets the error that it stands for."""

    @classmethod
    def of(cls, error: Exception) -> ModelFailed:
        """A provider's words may quote the prompt, which no journal holds."""
        is_theirs = isinstance(error, exceptions.ModelAPIError | exceptions.UnexpectedModelBehavior)
        message = "The model's request failed on an earlier run." if is_theirs else str(error)[:LONGEST_TEXT]
        fields = {
            name: value if isinstance(value, int | float) or name in _NAMES else None
            for name, value in vars(error).items()
            if not name.startswith("_")
        }
        return cls(type(error).__name__, message, fields | {"message": message})

    def error(self) -> Exception:
        if isinstance(self.__cause__, KNOWN):  # on the run in which it was raised
            real, self.__cause__ = self.__cause__, self.__cause__.__cause__
            return real
        kinds: list[type[Exception]] = list(KNOWN)
        for each in kinds:
            kinds += each.__subclasses__()
        kind = next((each for each in kinds if each.__name__ == self.code), exceptions.AgentRunError)
        error = RuntimeError.__new__(kind, self.message)
        vars(error).update(self.details or {})
        return error


def is_rate_limit(error: BaseException) -> bool:
    if isinstance(error, exceptions.ModelQuotaExceededError):  # it comes as a 429 too, and no wait mends it
        return False
    return isinstance(error, exceptions.ModelRateLimitError) or getattr(error, "status_code", None) == 429


def is_transient(error: BaseException) -> bool:
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(is_transient, error.exceptions))
    if isinstance(error, exceptions.ModelHTTPError) and (
        error.status_code == 408 or error.status_code >= 500
    ):
        return True
    return isinstance(error, exceptions.ModelAPIError) and (
        isinstance(error, _TRANSIENT) or is_rate_limit(error)
    )


def wait_after(error: BaseException) -> float | None:
    seconds = getattr(error, "retry_after", None)
    return None if seconds is None else min(seconds, LONGEST_WAIT)


def ask_for_retry(error: Exception) -> None:
    """The handler can still catch it by its own class. Left uncaught, it counts as a `Retry`."""
    retry = Retry(wait_after(error))
    retry.__cause__ = error
    vars(error)[COUNTS_AS] = retry
