"""What `reach doctor` has to say."""

from __future__ import annotations

from typing import Literal

from reach_mq.protocol.messages import Model


class Finding(Model):
    check: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding(check=check, level="ok", message=message)


def failure(check: str, message: str, fix: str) -> Finding:
    return Finding(check=check, level="error", message=message, fix=fix)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding(check=check, level="warning", message=message, fix=fix)
