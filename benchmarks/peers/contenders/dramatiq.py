"""Dramatiq with confirms; option `workers=N` sets worker threads. No AMQP results: fire only."""

import threading

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.peers.common import OPTIONS, QUEUE, URL, WINDOW, echo

WORKLOADS = ["fire"]

broker = RabbitmqBroker(url=URL, confirm_delivery=True)
dramatiq.set_broker(broker)


@dramatiq.actor(actor_name="echo", queue_name=QUEUE)
def task(payload):
    echo(payload)


def serve():
    broker.declare_queue(QUEUE, ensure=True)
    worker = dramatiq.Worker(broker, worker_threads=int(OPTIONS.get("workers", 8)))
    worker.queue_prefetch = WINDOW
    worker.start()
    threading.Event().wait()


class Client:
    def send(self, payload):
        task.send(payload)
