"""The gateway's `/metrics`: the whole fabric's tasks since this gateway started, and how things stand now."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from reach_mq.admin.traces import History
from reach_mq.admin.watch import Watch
from reach_mq.history.metrics import OTHER, TaskMetrics
from reach_mq.protocol.events import Event

MAX_NAMES = 200  # of schedules, and of budgets


class _Labels:
    """Programs may make up names, so only the first so many get a label of their own."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def of(self, name: str) -> str:
        if len(self._names) < MAX_NAMES:
            self._names.add(name)
        return name if name in self._names else OTHER


class FabricMetrics:
    def __init__(self, history: History, watch: Watch) -> None:
        self._history, self._watch = history, watch
        self._began = time.time()
        self._schedules, self._budgets = _Labels(), _Labels()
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
        yield from self._waiting_tasks()
        yield from self._groups()
        yield self._skipped_ticks()
        yield self._paused_budgets()

    def _waiting_tasks(self) -> Iterator[Metric]:
        parked: Counter[tuple[str, ...]] = Counter()
        on_budget: Counter[tuple[str, ...]] = Counter()
        for queue in self._watch.queues:
            for reason, count in queue.parked_for or ():
                parked[self._tasks.label(queue.capability), reason] += count
            for budget, count in (queue.on_budget or {}).items():
                on_budget[self._tasks.label(queue.capability), self._budgets.of(budget)] += count
        yield _gauge("reach_parked_tasks_by_reason", "Parked tasks, by what they wait for.", parked, "reason")
        yield _gauge(
            "reach_budget_waiting_tasks", "Running tasks that wait for a budget.", on_budget, "budget"
        )

    def _groups(self) -> Iterator[Metric]:
        stuck: Counter[tuple[str, ...]] = Counter()
        still: dict[tuple[str, ...], float] = {}
        for capability, held_up in self._watch.holdups.groups.items():
            labels = (self._tasks.label(capability),)
            stuck[labels] += len(held_up.stuck)
            still[labels] = max(still.get(labels, 0), held_up.longest_still)
        yield _gauge("reach_stuck_groups", "Groups with tasks in line that have not moved for long.", stuck)
        yield _gauge(
            "reach_group_still_seconds", "The longest that a group with a line has not moved.", still
        )

    def _skipped_ticks(self) -> Metric:
        skipped: Counter[tuple[str, str]] = Counter()
        for (schedule, reason), count in self._watch.skipped.items():
            skipped[self._schedules.of(schedule), reason] += count
        family = CounterMetricFamily(
            "reach_skipped_ticks", "Ticks that have made no task.", labels=["schedule", "reason"]
        )
        for labels, count in sorted(skipped.items()):
            family.add_metric(labels, count)
        return family

    def _paused_budgets(self) -> Metric:
        paused: dict[str, float] = {}
        for budget, left in self._watch.holdups.paused.items():
            label = self._budgets.of(budget)
            paused[label] = max(paused.get(label, 0), left)
        family = GaugeMetricFamily(
            "reach_budget_paused_seconds", "How much longer a budget is paused.", labels=["budget"]
        )
        for label, left in paused.items():
            family.add_metric([label], left)
        return family


def _gauge(name: str, text: str, values: Mapping[tuple[str, ...], float], *names: str) -> Metric:
    family = GaugeMetricFamily(name, text, labels=["capability", *names])
    for labels, value in sorted(values.items()):
        family.add_metric(labels, value)
    return family
