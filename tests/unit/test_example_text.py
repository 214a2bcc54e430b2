"""The example agents' own logic. A capability stays a plain function."""

import pytest

from workers import desk, faq, text

ENGLISH = (
    "A broker holds messages in queues. It rained on Tuesday. Workers take messages from the queues of the "
    "broker, e.g. one at a time. Lunch was late!\n\n"
    "If a worker dies, the broker hands its messages to another."
)
CHINESE = (
    "消息队列把任务交给工作进程。今天下雨了。工作进程崩溃时，消息队列会重新投递任务。"
    "他说：“午饭很好吃！”消息队列还支持优先级。"
)


def test_a_summary_keeps_the_central_sentences_in_their_order():
    assert text.summarize(ENGLISH, sentences=2).summary == (
        "A broker holds messages in queues. "
        "Workers take messages from the queues of the broker, e.g. one at a time."
    )
    assert text.summarize(CHINESE, sentences=2).summary == (
        "消息队列把任务交给工作进程。工作进程崩溃时，消息队列会重新投递任务。"
    )
    assert "他说：“午饭很好吃！”" in text.summarize(CHINESE, sentences=9).sentences
    assert text.summarize("Hi").summary == "Hi"
    assert text.summarize(" \n").sentences == []


def test_keywords_are_whole_words():
    assert text.keywords(ENGLISH, count=3).keywords == ["messages", "broker", "queues"]
    assert text.keywords(CHINESE, count=3).keywords == ["消息队列", "工作进程", "任务"]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("how long do refunds take?", "refund-time"),
        ("forgot PASSWORD", "password"),
        ("can I change my address", "address"),
        ("退款几天能到账", "refund-time"),
        ("能用支付宝吗", "payment"),
        ("我要开发票", "invoice"),
    ],
)
async def test_the_faq_finds_the_article_in_the_language_asked(query, best):
    [article] = (await faq.search(query, limit=1)).articles
    assert (article.id, article.answer.isascii()) == (best, query.isascii())


async def test_the_faq_admits_that_it_found_nothing():
    assert (await faq.search("what is the zebra")).articles == []


@pytest.mark.parametrize("message", ["A1001 我不想退货，快递到哪了", "No refund please, just track A1001"])
def test_a_refund_that_is_declined_is_not_paid(message):
    assert desk.intent(message).topic == "track"
