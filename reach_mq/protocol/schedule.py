"""A schedule as an agent declares it and a store keeps it, and its ticks. Times are seconds since 1970."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import ConfigDict

from reach_mq.protocol.codec import plain
from reach_mq.protocol.durations import seconds_in
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.files import mentions_files
from reach_mq.protocol.messages import Model
from reach_mq.protocol.names import check_capability, check_step_name, digest

MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
SHORTEST, LONGEST = 0.1, 366 * 86400
MAX_PARAMS = 2**16
MOST_COUNTED = 10_000


class Timing(Model):
    model_config = ConfigDict(frozen=True)

    cron: str | None = None
    every: float | None = None
    timezone: str = "UTC"

    @classmethod
    def of(cls, cron: object, every: object, timezone: object) -> Timing:
        if cron is not None and every is not None:
            raise ConfigError("A schedule has either `cron` or `every`, and this has both. Remove one.")
        if cron is None and every is None:
            raise ConfigError(
                'A schedule needs either `cron` or `every`, by that name: cron="0 9 * * mon-fri", or every=60.'
            )
        zone = _zone(str(timezone))
        if every is None:
            return cls(cron=" ".join(str(cron).split()), timezone=zone)._checked()
        if (seconds := seconds_in(every)) is None or not SHORTEST <= seconds <= LONGEST:
            raise ConfigError(
                f'`every` is from 0.1 seconds to a year, as in 90 or "5min", not {every!r:.60}.'
            )
        if zone != "UTC":
            raise ConfigError(
                "`every` counts plain seconds, so it has no `timezone`. For a local time, use `cron`."
            )
        return cls(every=seconds)

    def _checked(self) -> Timing:
        try:
            if self.after(datetime.now().timestamp()) is None:
                raise CronSimError("It never comes")
        except CronSimError as error:
            raise ConfigError(
                f"The cron expression `{self.cron:.100}` is wrong: {str(error).lower()}. It has a minute (0-59), "
                "hour (0-23), day (1-31), month (1-12 or jan-dec) and weekday (0-7 or sun-sat), with ranges that "
                f'rise, as in "30 9 * * mon-fri", or is one of {", ".join(MACROS)}.'
            ) from None
        return self

    def __str__(self) -> str:
        return f"every {self.every:g} s" if self.every else f"{self.cron} ({self.timezone})"

    def after(self, time: float) -> float | None:
        return next(self.ticks(time), None)

    def ticks(self, after: float) -> Iterator[float]:
        if self.every:
            # They are whole milliseconds from 1970, so every worker has the same.
            step = round(self.every * 1000)
            ticks = (number * step / 1000 for number in itertools.count(int(after * 1000 // step)))
        else:
            seconds, minutes = self._seconds_and_minutes(after - 60, reverse=False)
            ticks = (minute + second for minute in minutes for second in seconds)
        for tick in ticks:
            if tick > after:  # cronsim, if it starts within a repeated hour, begins in the first of the two
                yield (after := tick)

    def latest(self, now: float) -> float | None:
        """The last tick that is not after `now`."""
        if self.every:
            start: float | None = now - 2 * self.every
        else:
            # Backwards it can miss one at a change of daylight saving, so that only gives the place to start.
            start = next(
                (each for each in self._seconds_and_minutes(now, reverse=True)[1] if each < now - 60), None
            )
        return (
            None
            if start is None
            else max(itertools.takewhile(lambda tick: tick <= now, self.ticks(start - 1)), default=None)
        )

    def count(self, after: float, before: float) -> int:
        """How many ticks lie between the two times, up to `MOST_COUNTED`."""
        between = itertools.takewhile(lambda tick: tick < before, self.ticks(after))
        return sum(1 for _ in itertools.islice(between, MOST_COUNTED))

    def _seconds_and_minutes(self, start: float, *, reverse: bool) -> tuple[list[int], Iterator[float]]:
        """cronsim gets only five fields, because with six it would fire twice in a repeated hour."""
        text, moment = (
            MACROS.get(str(self.cron).lower(), str(self.cron)),
            datetime.fromtimestamp(start, ZoneInfo(self.timezone)),
        )
        minutes = CronSim(" ".join(text.split()[-5:]), moment, reverse)
        return sorted(CronSim(text, moment).seconds), (minute.timestamp() for minute in minutes)


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        zones = sorted(available_timezones())
        alike = [zone for zone in zones if zone.lower().endswith(name.lower().replace(" ", "_"))]
        places = [zone for zone in zones if "/" in zone]  # `PST` is near to `MST`, and an hour from it
        hint = f" Did you mean `{min(alike, key=len)}`?" if name and alike else did_you_mean(name, places)
        raise ConfigError(
            f"There is no time zone `{name:.60}`.{hint or ' Name one as in `Europe/Oslo`.'}"
        ) from None


class Schedule(Model):
    model_config = ConfigDict(extra="allow")

    name: str
    capability: str
    params: dict[str, Any]
    timing: Timing
    overlap: bool = False
    catch_up: float = 3600

    @classmethod
    def of(
        cls,
        capability: str,
        params: Any,
        timing: Timing,
        *,
        name: str | None,
        overlap: bool,
        catch_up: object,
    ) -> Schedule:
        if callable(capability):
            raise ConfigError(
                '`schedule` needs a capability\'s name, as in `agent.schedule("report.daily", cron=...)`.'
            )
        check_capability(capability, reserved=False)
        if (seconds := seconds_in(catch_up)) is None or not 0 <= seconds < math.inf:
            raise ConfigError(f"`catch_up` is a number of seconds from 0 up, not {catch_up!r:.60}.")
        try:
            given = {} if params is None else params
            data = plain(given, what="params", code="invalid_params", limit=MAX_PARAMS, read_back=True)
        except ReachError as error:
            raise ConfigError(
                f"The schedule of `{capability}` cannot keep its params. {error.message}"
            ) from None
        if not isinstance(data, dict) or mentions_files(data):
            raise ConfigError(
                f"The params of a schedule are a mapping without a `File`, unlike those for `{capability}`."
            )
        name = capability if name is None else check_step_name(name, "a schedule", hint="")
        return cls(
            name=name, capability=capability, params=data, timing=timing, overlap=overlap, catch_up=seconds
        )

    def task_id(self, tick: float) -> str:
        return digest("tick", self.name, round(tick * 1000))
