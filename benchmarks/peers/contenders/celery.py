"""Celery with rpc:// results, late acks and confirms; no events, gossip or mingle.

Options: `pool=prefork` runs two child processes instead of the solo pool;
`noconfirm` turns publisher confirms off (Celery's default, a weaker guarantee).
"""

from celery import Celery

from benchmarks.peers.common import OPTIONS, QUEUE, URL, WINDOW, echo

POOL = OPTIONS.get("pool", "solo")
CONCURRENCY = 1 if POOL == "solo" else 2

app = Celery("bench", broker=URL, backend="rpc://")
app.conf.update(
    broker_transport_options={"confirm_publish": "noconfirm" not in OPTIONS},
    task_acks_late=True,
    task_default_queue=QUEUE,
    worker_prefetch_multiplier=WINDOW // CONCURRENCY,
    worker_enable_remote_control=False,
    worker_disable_rate_limits=True,
)


@app.task(name="call")
def call_task(payload):
    return echo(payload)


@app.task(name="send", ignore_result=True)
def send_task(payload):
    echo(payload)


def serve():
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    app.worker_main(["--quiet", "worker", f"--pool={POOL}", f"--concurrency={CONCURRENCY}", *quiet])


class Client:
    def send(self, payload):
        send_task.delay(payload)

    def call(self, payload):
        result = call_task.delay(payload)
        return lambda: result.get(timeout=30)
