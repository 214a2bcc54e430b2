"""The after-sales desk asks a person before a large refund."""

from pathlib import Path

import pytest

from reach_mq.testing import Fabric
from reach_mq.workflows.files import load_agent
from workers import desk, faq, shop


@pytest.fixture
async def fabric():
    workflow = load_agent(Path(desk.__file__).with_name("after_sales.yaml"))
    async with Fabric(desk.agent, shop.agent, faq.agent, workflow, clock="manual") as fabric:
        yield fabric


def orders_in(table):
    with shop.database() as db:
        return [row["order_id"] for row in db.execute(f"SELECT order_id FROM {table}")]


async def ask(fabric, answer):
    task = await fabric.client.submit("desk.after_sales", {"message": "I want to return order A1006"})
    await fabric.advance(86400)
    [wait] = await task.waits()
    assert wait.question == {"text": "Refund this order?", "order_id": "A1006", "amount_fen": 79800}
    assert orders_in("pickups") == ["A1006"]
    if answer is not None:
        await task.signal("approval", {"ok": answer})
    await fabric.advance(2 * 86400)
    return await task.result(30)


@pytest.mark.parametrize(("answer", "code"), [(False, "REFUND_DECLINED"), (None, "wait_timeout")])
async def test_without_approval_nothing_is_paid_and_the_courier_is_called_off(fabric, answer, code):
    assert (await ask(fabric, answer)).error.code == code
    assert (orders_in("refunds"), orders_in("pickups")) == ([], [])


async def test_an_approved_refund_is_paid_and_a_later_refusal_leaves_its_pickup(fabric):
    assert (await ask(fabric, True)).unwrap()["refund"]["amount_fen"] == 79800
    assert not (await ask(fabric, False)).ok
    assert len(fabric.calls("order.cancel_pickup")) == 1
    assert orders_in("refunds") == orders_in("pickups") == ["A1006"]
