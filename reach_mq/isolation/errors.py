"""How a child process can end, besides by what its handler returns or raises."""

from __future__ import annotations

import signal


class ProcessDied(Exception):
    """A child process ended without being told to."""

    @classmethod
    def of(cls, exit_code: int | None, last_words: str) -> ProcessDied:
        if exit_code is None:
            how = "was lost, because the process that watched it was killed"
        elif exit_code < 0:
            name = next((each.name for each in signal.Signals if each == -exit_code), f"signal {-exit_code}")
            hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
            how = f"was killed by {name}{hint}"
        else:
            how = f"exited with code {exit_code}"
        error = cls(f"The handler's process {how}.")
        if last_words:
            error.add_note(last_words)  # A note is logged with the traceback, and not sent to the caller.
        return error


class Stopped(Exception):
    """The worker's answer to a durable handler that must stop. Its argument says whether it is being suspended."""
