"""Taskiq on a classic queue (its default is quorum). It ships no AMQP result backend: fire only."""

from taskiq.acks import AcknowledgeType
from taskiq.api import run_receiver_task
from taskiq_aio_pika import AioPikaBroker, Exchange, Queue, QueueType

from benchmarks.peers.common import QUEUE, URL, WINDOW, echo

WORKLOADS = ["fire"]

broker = AioPikaBroker(
    URL,
    qos=WINDOW,
    exchange=Exchange(name=QUEUE),
    task_queues=[Queue(name=QUEUE, type=QueueType.CLASSIC)],
    dead_letter_queue=Queue(name=f"{QUEUE}.dead", type=QueueType.CLASSIC),
)


@broker.task(task_name="echo")
async def task(payload: dict) -> dict:
    return echo(payload)


async def serve():
    broker.is_worker_process = True
    await broker.startup()
    await run_receiver_task(
        broker, max_async_tasks=WINDOW, max_prefetch=WINDOW, ack_time=AcknowledgeType.WHEN_EXECUTED
    )


class Client:
    async def start(self):
        await broker.startup()

    async def send(self, payload):
        await task.kiq(payload)

    async def close(self):
        await broker.shutdown()
