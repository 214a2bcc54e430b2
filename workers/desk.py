"""The after-sales desk: reads a customer's message, in English or Chinese, and proposes what to do.

Rules stand where a real desk would ask a model. after_sales.yaml joins this agent to shop.py and faq.py.
"""

import re
import unicodedata
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from reach_mq import Agent, Context, Fail

agent = Agent("desk", version="1.0.0", calls=["order.lookup", "product.prices"])
parcels = Agent("parcels", version="1.0.0", calls=["order.lookup"])

Topic = Literal["return", "track", "price", "other"]
Language = Literal["en", "zh"]
Message = Annotated[str, Field(min_length=1, max_length=10_000)]

RETURN_DAYS = 30
# The first that matches wins.
TOPICS: dict[Topic, str] = {
    "return": r"\b(return|refund|money back|send (it|them|this) back)\b|退货|退款|退钱|退掉|退了",
    "track": r"\b(where|track|tracking|parcel|arrived?|shipped)\b|快递|物流|到哪|包裹|发货|没到|没收到",
    "price": r"\b(prices?|costs?|how much)\b|多少钱|价格|价钱|怎么卖",
}
DECLINED = r"(n['’]t|\bnot|\bno)\b[\w ]{0,20}?\b(return|refund)\b|(不|别)[想要用需是]{0,2}退"
PHRASES = {
    "refund": (
        "We will collect the {product} and refund ¥{yuan:.2f}.",
        "我们会上门取回{product}，并退款 {yuan:.2f} 元。",
    ),
    "too_late": (
        "We delivered the {product} {days} days ago, and returns close after {limit}.",
        "{product}已签收 {days} 天，超过了 {limit} 天的退货期。",
    ),
    "on_its_way": (
        "The parcel with your {product} is on its way, last seen in {location}.",
        "您的{product}正在运输中，最新位置：{location}。",
    ),
    "delivered": ("We delivered the {product} {days} days ago.", "您的{product}已于 {days} 天前签收。"),
    "price": ("{product}: ¥{yuan:.2f}.", "{product}：{yuan:.2f} 元。"),
    "which_order": ("What is the order number? It looks like A1001.", "请提供订单号，例如 A1001。"),
    "unsure": ("Sorry, I have no answer to that.", "抱歉，这个问题我还回答不了。"),
}


class Intent(BaseModel):
    topic: Topic
    language: Language
    order_id: str | None


class OrderFacts(BaseModel):
    """All that a solution may know of an order. Any other field, such as a phone, is refused."""

    model_config = ConfigDict(extra="forbid")

    product: dict[str, str]
    amount_fen: int
    days_since_delivery: int | None
    location: str


class Solution(BaseModel):
    action: Literal["refund", "decline", "ask", "answer"]
    text: str
    refund_fen: int = 0


def say(phrase: str, language: Language, **values: Any) -> str:
    english, chinese = PHRASES[phrase]
    return (chinese if language == "zh" else english).format(**values)


@agent.capability("desk.intent", text_param=False)
def intent(message: Message) -> Intent:
    """Label a message with its topic, language and order number."""
    text = re.sub(DECLINED, " ", unicodedata.normalize("NFKC", message).lower())
    number = re.search(r"(?<![a-z0-9])[a-z][0-9]{4,}", text)
    return Intent(
        topic=next((topic for topic, words in TOPICS.items() if re.search(words, text)), "other"),
        language="zh" if re.search(r"[\u4e00-\u9fff]", message) else "en",
        order_id=number[0].upper() if number else None,
    )


@agent.capability("desk.solution")
def solution(
    topic: Topic,
    language: Language,
    order: OrderFacts | None = None,
    prices: list[dict[str, Any]] | None = None,
    advice: str | None = None,
) -> Solution:
    """Propose what the desk should do, given the facts of a case."""
    if prices:
        lines = (
            say("price", language, product=p["product"][language], yuan=p["price_fen"] / 100) for p in prices
        )
        return Solution(action="answer", text=" ".join(lines))
    if topic not in ("return", "track"):
        return Solution(action="answer", text=advice or say("unsure", language))
    if order is None:
        return Solution(action="ask", text=f"{advice or ''} {say('which_order', language)}".strip())
    days = order.days_since_delivery
    facts = {"product": order.product[language], "days": days, "location": order.location}
    if days is None or topic == "track":
        return Solution(
            action="answer", text=say("on_its_way" if days is None else "delivered", language, **facts)
        )
    if days > RETURN_DAYS:
        return Solution(action="decline", text=say("too_late", language, limit=RETURN_DAYS, **facts))
    text = say("refund", language, yuan=order.amount_fen / 100, **facts)
    return Solution(action="refund", text=text, refund_fen=order.amount_fen)


async def about_order(topic: Topic, text: str, order_id: str | None, ctx: Context) -> Solution:
    read = intent(text)
    if not (order_id := read.order_id or order_id):
        return solution(topic, read.language)
    order = (await ctx.call("order.lookup", {"order_id": order_id})).unwrap()["order"]
    if order is None:
        raise Fail("ORDER_NOT_FOUND", f"There is no order {order_id}.")
    return solution(
        topic, read.language, OrderFacts(**{name: order[name] for name in OrderFacts.model_fields})
    )


@agent.capability(
    "desk.return_goods",
    text_param="text",
    examples=[
        "I want to return this",
        "can I send it back and get my money back",
        "the kettle arrived broken, I'd like a refund",
        "please start a return for order A1001",
        "it doesn't fit, take it back",
        "I changed my mind and don't want it any more",
        "you sent the wrong item, refund me",
        "how do I return these headphones",
        "the quality is poor and I want to give it back",
        "arrange a pickup for my return",
        "我要退货",
        "这个能退吗",
        "水壶收到就是坏的，给我退款",
        "订单 A1002 申请退货",
        "尺寸不合适，想退掉",
        "我不想要了，把钱退给我",
        "发错货了，我要退",
        "耳机怎么退",
        "质量太差了，退钱",
        "帮我安排上门取件退货",
    ],
)
async def return_goods(text: Message, ctx: Context, order_id: str | None = None) -> Solution:
    """Say whether goods can be returned, and for what refund. It pays nothing."""
    return await about_order("return", text, order_id, ctx)


@parcels.capability(
    "desk.track_parcel",
    text_param="text",
    examples=[
        "where is my parcel",
        "track order A1003",
        "has my order shipped yet",
        "when will my package arrive",
        "it's been a week and nothing has come",
        "check the delivery status for me",
        "is the courier coming today",
        "the tracking hasn't updated in days",
        "was my lamp delivered",
        "how far along is my shipment",
        "我的快递到哪了",
        "查一下订单 A1003 的物流",
        "发货了吗",
        "包裹什么时候能到",
        "一个星期了还没收到",
        "帮我看看配送进度",
        "今天能送到吗",
        "物流好几天没更新了",
        "我的台灯签收了没有",
        "顺便查下快递",
    ],
)
async def track_parcel(text: Message, ctx: Context, order_id: str | None = None) -> Solution:
    """Say where the parcel of an order is."""
    return await about_order("track", text, order_id, ctx)


@agent.capability(
    "desk.quote_price",
    text_param="text",
    examples=[
        "how much is the kettle",
        "what do the headphones cost",
        "price of the lamp, please",
        "is the backpack expensive",
        "send me your price list",
        "what are you charging for this",
        "which product is the cheapest",
        "can I get a quote",
        "what does it sell for now",
        "how much would I pay for one",
        "水壶多少钱",
        "耳机什么价格",
        "台灯怎么卖",
        "背包贵不贵",
        "发一份价目表给我",
        "这个卖多少",
        "哪款最便宜",
        "能报个价吗",
        "现在售价是多少",
        "买一个要花多少钱",
    ],
)
async def quote_price(text: Message, ctx: Context) -> Solution:
    """Say what a product costs."""
    found = (await ctx.call("product.prices", {"mentioned_in": text})).unwrap()
    return solution("price", intent(text).language, prices=found["prices"])
