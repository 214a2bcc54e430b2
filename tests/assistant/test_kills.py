"""The assistant in real processes on RabbitMQ, under `kill -9`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_mq import Status
from tests.faults.scene import Scene
from tests.support import eventually_sync
from tests.support.chat_model import Payments, RefundingModel

PARAMS = {"message": "Refund A1002."}


class Shop(Scene):
    def __init__(self, broker, folder):
        super().__init__(broker, folder)
        self.model, self.payments = self.enter_context(RefundingModel()), self.enter_context(Payments())
        self.chunks, self.rewinds = [], []
        self._holds = []
        self.callback(lambda: [hold.set() for hold in self._holds])

    def start(self, target="workers.assistant"):
        env = {**self.model.env, "PAYMENTS_URL": self.payments.url, "REACH_LEASE": 2}
        return self.worker("tests.assistant.paying_shop", target=target, **env)

    def hold(self):
        """Keeps a stand-in from going on, so that its caller can be killed in mid-request."""
        self._holds.append(hold := threading.Event())
        hold.wait()

    def replace_worker_when(self, condition):
        eventually_sync(condition, 60)
        self.kill(*self.workers)
        self.start()

    def stall_first_answer_to(self, *turns):
        def after_token(said, token):
            if said.turn in turns and self.model.turns.count(said.turn) == 1:
                self.hold()

        self.model.after_token = after_token

    def is_reading(self, turn):
        return turn in self.model.turns and self.model.last(turn).tokens[0] in self.chunks

    def read(self):
        """Streams a conversation in the background, and approves its refund."""

        def rewind(standing):
            self.rewinds.append(self.chunks[standing:])
            del self.chunks[standing:]

        def approve(wait):
            client.task(wait.task_id).signal(wait.name, {"ok": True})

        def read():
            for chunk in client.stream(
                "assistant.chat", PARAMS, timeout=120, on_rewind=rewind, on_wait=approve
            ):
                self.chunks.append(chunk)

        threads, client = ThreadPoolExecutor(1), self.client
        self.callback(threads.shutdown, wait=False)
        return threads.submit(read)


@pytest.fixture
def shop(broker, tmp_path):
    with Shop(broker, tmp_path) as shop:
        yield shop


def test_killed_in_its_third_turn_it_makes_four_model_calls_and_refunds_once(shop):
    shop.stall_first_answer_to(3)
    shop.start()
    reading = shop.read()
    shop.replace_worker_when(lambda: shop.is_reading(3))
    reading.result(120)

    assert shop.model.turns == [1, 2, 3, 3]
    assert [request.body for request in shop.payments.requests] == [shop.model.last(2).params]
    assert shop.rewinds == [shop.model.said[2].tokens[:1]]
    assert "".join(shop.chunks) == shop.model.right_text


def test_killed_as_it_words_a_refund_and_again_as_it_pays_it_pays_once(shop):
    pay = shop.payments.answer

    def pay_and_stall_the_first_time(request):
        answer = pay(request)
        if len(shop.payments.requests) == 1:
            shop.hold()
        return answer

    shop.payments.answer = pay_and_stall_the_first_time
    shop.stall_first_answer_to(2)
    shop.start()
    reading = shop.read()
    shop.replace_worker_when(lambda: shop.is_reading(2))
    shop.replace_worker_when(lambda: shop.payments.paid)
    reading.result(120)

    assert shop.model.turns == [1, 2, 2, 3]
    assert len(shop.payments.requests) == 2
    assert list(shop.payments.paid.values()) == [shop.model.last(2).params]
    assert "".join(shop.chunks) == shop.model.right_text


def test_tasks_that_wait_for_approval_hold_no_slot_and_outlive_their_workers(shop):
    def waiting_task():
        task = shop.client.submit("assistant.chat", PARAMS)
        eventually_sync(lambda: task.waits() and task.status() is Status.WAITING, 60)
        return task

    def approve(task):
        (wait,) = task.waits()
        task.signal(wait.name, {"ok": True})
        assert task.result(60).unwrap()["turns"] == 3

    worker = shop.start("tests.assistant.two_slots")
    waiting = [waiting_task(), waiting_task()]
    approve(waiting_task())
    for _ in range(4):
        shop.kill(worker)
        worker = shop.start("tests.assistant.two_slots")
        assert [task.status() for task in waiting] == [Status.WAITING] * 2
    assert len(shop.payments.paid) == 1

    for task in waiting:
        approve(task)
    assert sorted(shop.model.turns) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert len(shop.payments.requests) == len(shop.payments.paid) == 3
