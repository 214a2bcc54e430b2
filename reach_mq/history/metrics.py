"""Prometheus metrics, fed by events. Needs prometheus-client."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from reach_mq.history.figures import UNKNOWN
from reach_mq.protocol.names import is_capability

MAX_CAPABILITIES = 200
OTHER = "(other)"
REMEMBERED = 50_000
GUARDS = ("forbidden", "call_loop", "too_deep")
SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class TaskMetrics:
    """No label holds an id, a key, a step or a handler's error code, and only so many capabilities get their own."""

    def __init__(self, prefix: str) -> None:
        self.registry = registry = CollectorRegistry()
        self._names: set[str] = set()
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"{prefix}_{name}", text, ["capability", *labels], registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"{prefix}_{name}", text, ["capability"], buckets=SECONDS, registry=registry)

        self._tasks = counter("tasks", "Tasks that have ended.", "status")
        self._refused = counter("refused_calls", "Calls that a guard refused, by the caller.", "code")
        self._plain = {
            "started": counter("attempts", "Attempts that have started."),
            "retrying": counter("retries", "Attempts after which the task runs again."),
            "breaker_opened": counter("breaker_openings", "Times that a breaker has opened."),
            "wait_opened": counter("waits", "Waits for a signal that have opened."),
            "signalled": counter("signals", "Signals that were kept."),
            "suspended": counter("suspensions", "Times that a durable task was parked."),
            "resumed": counter("resumptions", "Times that a suspended task has gone on."),
        }
        self._steps = counter("steps", "Steps of durable handlers that have run.", "status")
        self._seconds = histogram("task_duration_seconds", "The run time of each task's last attempt.")
        self._step_seconds = histogram("step_duration_seconds", "The run time of each step.")

    def observe(self, event: Mapping[str, Any]) -> None:
        kind, code = "resumed" if event.get("resumed") else event["kind"], event.get("code")
        if kind in self._plain:
            self._plain[kind].labels(self.label(event.get("capability"))).inc()
        elif kind == "step_finished":
            name = self.label(event.get("capability"))
            self._steps.labels(name, "succeeded" if event.get("status") == "succeeded" else "failed").inc()
            self._step_seconds.labels(name).observe((event.get("runtime_ms") or 0) / 1000)
        elif kind == "refused":
            self._refused.labels(self.label(event.get("caller")), code if code in GUARDS else OTHER).inc()
        elif kind == "finished" and event.get("status") and self._first_ending(event.get("task_id") or ""):
            name = UNKNOWN if code == "capability_not_found" else self.label(event.get("capability"))
            self._tasks.labels(name, str(event["status"])).inc()
            if event.get("runtime_ms") and not event.get("replayed"):
                self._seconds.labels(name).observe(event["runtime_ms"] / 1000)

    def label(self, capability: str | None) -> str:
        if capability in self._names:
            return capability
        with self._lock:
            if capability and is_capability(capability) and len(self._names) < MAX_CAPABILITIES:
                self._names.add(capability)
                return capability
        return OTHER

    def page(self) -> str:
        return _page(self.registry.collect())

    def _first_ending(self, task_id: str) -> bool:
        """Each copy of an ended task says so again."""
        if task_id in self._ended:
            return False
        self._ended[task_id] = None
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)
        return True


def merge(pages: Iterable[str | None]) -> str:
    """Several processes' pages as one. They are told apart, not summed, since each may restart by itself."""
    families: dict[str, Metric] = {}
    for number, page in enumerate(pages):
        for family in text_string_to_metric_families(page or ""):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [
                s._replace(labels={**s.labels, "process": str(number)}) for s in family.samples
            ]
    return _page(families.values())


def _page(families: Iterable[Metric]) -> str:
    class Collected:
        def collect(self) -> Iterable[Metric]:
            for family in families:
                # The library's `_created` series would double the page, and nothing here needs them.
                family.samples = [s for s in family.samples if s.name != f"{family.name}_created"]
                yield family

    return generate_latest(Collected()).decode()
