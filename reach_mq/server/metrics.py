"""The gateway's `/metrics`: the whole fabric's tasks since this gateway started, and how things stand now."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from reach_mq.admin.traces import History
from reach_mq.admin.watch import Watch
from reach_mq.history.metrics import TaskMetrics
from reach_mq.protocol.events import Event


class FabricMetrics:
    def __init__(self, history: History, watch: Watch) -> None:
        self._history, self._watch = history, watch
        self._began = time.time()
        self._tasks = TaskMetrics("reach")
        self._tasks.registry.register(self)
        history.follower.listeners.append(self._hear)

    def page(self) -> str:
        return self._tasks.page()

    def _hear(self, event: Event) -> None:
        if event.at >= self._began:  # or catching up would look like a burst of traffic
            self._tasks.observe(vars(event))

    def collect(self) -> Iterator[Metric]:
        fabric, label = self._history.fabric, self._tasks.label
        waiting: Counter[tuple[str, ...]] = Counter()
        parked: Counter[tuple[str, ...]] = Counter()
        for queue in self._watch.queues:
            if queue.parked is not None:
                parked[(label(queue.capability),)] += queue.parked
            waiting[label(queue.capability) if queue.capability else "", queue.kind] += queue.ready
        instances: Counter[tuple[str, ...]] = Counter(
            (label(name), offer.state)
            for heard in fabric.directory.heard.values()
            for name, offer in heard.heartbeat.capabilities.items()
        )
        alerts: Counter[tuple[str, ...]] = Counter(
            (label(capability), name) for name, capability in self._watch.alerts.firing
        )
        yield _gauge("reach_queue_messages", "Messages that wait in queues.", waiting, "kind")
        yield _gauge("reach_parked_tasks", "Tasks whose request is in the store, and in no queue.", parked)
        yield _gauge("reach_instances", "Live instances.", instances, "state")
        yield _gauge("reach_alerts", "Alerts that are firing.", alerts, "alert")
        yield GaugeMetricFamily(
            "reach_broker_connected", "Whether the gateway reaches the broker.", fabric.transport.connected
        )
        yield GaugeMetricFamily(
            "reach_history_current", "Whether history follows the stream.", self._history.follower.current
        )


def _gauge(name: str, text: str, values: Counter[tuple[str, ...]], *names: str) -> Metric:
    family = GaugeMetricFamily(name, text, labels=["capability", *names])
    for labels, value in sorted(values.items()):
        family.add_metric(labels, value)
    return family
