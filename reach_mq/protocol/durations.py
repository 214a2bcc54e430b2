"""Durations and rates, as users write them."""

from __future__ import annotations

import re
from datetime import timedelta

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(s|m|min|h|d|w|)\s*")
_RATE = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?)\s*/\s*(\d*)\s*(s|m|min|h|d)\s*")
RATE_EXAMPLES = '"10/s", "600/min", "1000/h", "50000/d" or "100/10s"'


def seconds_in(duration: object) -> float | None:
    """Of a number, a `timedelta`, or text such as `90s`, `5min`, `2h` or `1d`."""
    if isinstance(duration, str):
        return float(found[1]) * _SECONDS[found[2]] if (found := _DURATION.fullmatch(duration)) else None
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return duration if isinstance(duration, int | float) and not isinstance(duration, bool) else None


def amount_and_period(rate: object) -> tuple[float, int] | None:
    """Of text such as `600/min`, with the period in seconds. None if it is no rate, or if either is zero."""
    if not isinstance(rate, str) or not (found := _RATE.fullmatch(rate)):
        return None
    amount, period = float(found[1].replace("_", "")), int(found[2] or 1) * _SECONDS[found[3]]
    return (amount, period) if amount and period else None
