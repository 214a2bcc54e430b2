"""The example in docs/how-to/postgres.md runs."""

import subprocess
import sys

import pytest

from tests.support.recipes import recipe

ORDERS = """
import os
import psycopg
from reach_mq import Agent

agent = Agent("orders")

@agent.capability("order.confirm")
def confirm(order_id: int) -> int:
    with psycopg.connect(os.environ["REACH_STORE_URL"]) as connection:
        return connection.execute("SELECT id FROM orders WHERE id = %s", [order_id]).fetchone()[0]
"""


@pytest.mark.on_broker
def test_the_checkout_confirms_its_order(reach, sql, tmp_path):
    checkout = recipe("checkout.py", "postgres.md")
    (tmp_path / "orders.py").write_text(ORDERS)
    sql("CREATE TABLE orders (id serial)")
    reach.spawn("worker", "orders.py").wait_for("worker ready")
    done = subprocess.run(
        [sys.executable, "-c", checkout], env=reach.environment(None), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "succeeded\n"), done.stderr
