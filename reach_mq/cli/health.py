"""A worker's health port. It runs in threads, so it answers while a handler blocks the event loop."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from reach_mq import listening

if TYPE_CHECKING:
    from reach_mq.worker.runtime import WorkerRuntime

Page = Callable[[], tuple[int, str]]  # gives the status and the text
_NO_METRICS: dict[str, Page] = {
    "/metrics": lambda: (501, "Metrics need an extra: pip install 'reach-mq[server]'\n")
}


def listen(host: str, port: int) -> socket.socket:
    return listening.listen(host, port, flags="--health-host or --health-port")


def probes(ready: Callable[[], bool], why_dead: Callable[[], str | None] = lambda: None) -> dict[str, Page]:
    return {
        "/livez": lambda: (503, f"{reason}\n") if (reason := why_dead()) else (200, "alive\n"),
        "/readyz": lambda: (200, "ready\n") if ready() else (503, "not ready\n"),
    }


def metrics(worker: WorkerRuntime) -> dict[str, Page]:
    if not find_spec("prometheus_client"):
        return _NO_METRICS
    from prometheus_client import Gauge

    from reach_mq.history.metrics import TaskMetrics

    tasks = TaskMetrics("reach_worker")
    worker.event_listeners.append(tasks.observe)
    ready = Gauge("reach_worker_ready", "Whether /readyz says so.", registry=tasks.registry)
    ready.set_function(lambda: worker.ready)
    return {"/metrics": lambda: (200, tasks.page())}


def merged_metrics(read_pages: Callable[[], Iterable[str | None]]) -> dict[str, Page]:
    """`read_pages` gives the metrics of each child process, or None for one that does not answer."""
    if not find_spec("prometheus_client"):
        return _NO_METRICS
    from reach_mq.history.metrics import merge

    return {"/metrics": lambda: (200, merge(read_pages()))}


def serve(listener: socket.socket, pages: Mapping[str, Page]) -> None:
    """Until the process ends."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0])
            status, text = page() if page else (404, f"There is only {', '.join(pages)}\n")
            body = text.encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """Probes come every few seconds, and are not news."""

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="reach-health", daemon=True).start()
