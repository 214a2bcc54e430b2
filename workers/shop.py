"""The shop's records, in SQLite: orders, prices, pickups and refunds. Only it sees phones and addresses."""

import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from platformdirs import user_data_path
from pydantic import BaseModel

from reach_mq import Agent, Fail


class Order(BaseModel):
    order_id: str
    product: dict[str, str]
    amount_fen: int
    days_since_delivery: int | None
    location: str
    phone: str
    address: str


class Lookup(BaseModel):
    found: bool
    order: Order | None = None


class Price(BaseModel):
    product: dict[str, str]
    price_fen: int


class Prices(BaseModel):
    prices: list[Price]


class Refund(BaseModel):
    refund_id: int
    order_id: str
    amount_fen: int


@contextmanager
def database() -> Iterator[sqlite3.Connection]:
    home = Path(os.environ.get("REACH_HOME") or user_data_path("reach-mq", appauthor=False)).expanduser()
    home.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(home / "shop.db", timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        yield db


@asynccontextmanager
async def stocked() -> AsyncIterator[None]:
    with database() as db:
        db.executescript(Path(__file__).with_name("shop.sql").read_text(encoding="utf-8"))
    yield


agent = Agent("shop", version="1.0.0", lifespan=stocked)


@agent.capability("order.lookup")
def lookup(order_id: str | None) -> Lookup:
    """Fetch an order by its number."""
    with database() as db:
        row = db.execute(
            "SELECT *, quantity * price_fen AS amount_fen FROM orders JOIN products USING (sku) "
            "WHERE order_id = ?",
            [order_id],
        ).fetchone()
    if row is None:
        return Lookup(found=False)
    return Lookup(found=True, order=Order.model_validate({**row, "product": names(row)}))


@agent.capability("product.prices")
def prices(mentioned_in: str = "") -> Prices:
    """List the prices of the products that a text mentions, or else of all."""
    with database() as db:
        rows = db.execute("SELECT * FROM products ORDER BY price_fen").fetchall()
    mentioned = [row for row in rows if row["en"] in mentioned_in.lower() or row["zh"] in mentioned_in]
    return Prices(prices=[Price(product=names(row), price_fen=row["price_fen"]) for row in mentioned or rows])


@agent.capability("order.book_pickup", text_param=False)
def book_pickup(order_id: str) -> None:
    """Have a courier collect an order. A row in the `pickups` table stands for the booking."""
    with database() as db:
        db.execute("INSERT OR IGNORE INTO pickups VALUES (?)", [order_id])


@agent.capability("order.cancel_pickup", text_param=False)
def cancel_pickup(order_id: str) -> None:
    """Call the courier off, if one is booked. An order that has been refunded is still collected."""
    with database() as db:
        db.execute(
            "DELETE FROM pickups WHERE order_id = ? AND order_id NOT IN (SELECT order_id FROM refunds)",
            [order_id],
        )


@agent.capability("order.refund", repeatable=False, text_param=False)
def refund(order_id: str, amount_fen: int) -> Refund:
    """Pay an order back. A row in the `refunds` table stands for the payment."""
    order = lookup(order_id).order
    if order is None:
        raise Fail("ORDER_NOT_FOUND", f"There is no order {order_id}.")
    if not 0 < amount_fen <= order.amount_fen:
        raise Fail("BAD_AMOUNT", f"A refund of {order_id} is from 1 to {order.amount_fen} fen.")
    with database() as db:
        # An idempotency key protects for a week; the table's UNIQUE protects for good.
        db.execute("INSERT OR IGNORE INTO refunds VALUES (NULL, ?, ?)", [order_id, amount_fen])
        return Refund(**db.execute("SELECT * FROM refunds WHERE order_id = ?", [order_id]).fetchone())


def names(row: sqlite3.Row) -> dict[str, str]:
    return {"en": row["en"], "zh": row["zh"]}
