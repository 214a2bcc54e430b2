"""BM25 search over a shop's FAQ, in English and Chinese."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, Field

from reach_mq import Agent

agent = Agent("faq", version="1.0.0")

# BM25's usual constants: how soon repeats of a term stop counting, and how much a long text is marked down.
K1, B = 1.5, 0.75
FILLER = re.compile(
    r"\b(?:a|an|and|can|do|does|for|how|i|in|is|it|me|my|of|or|the|to|we|what|you|your)\b|怎么|可以|我们"
)


class Article(BaseModel):
    id: str
    question: str
    answer: str
    score: float = 0


class Found(BaseModel):
    articles: list[Article]


def tokens(text: str) -> list[str]:
    """English words without their endings, and each pair of neighbouring Chinese characters."""
    text = FILLER.sub(" ", text.casefold())
    stems = [re.sub(r"(?<=...)(?:ing|ed|es|e|s)$", "", word) for word in re.findall("[a-z]{2,}", text)]
    return stems + re.findall(r"(?=([\u4e00-\u9fff]{2}))", text)


class Index:
    def __init__(self, articles: list[Article]) -> None:
        self.articles = articles
        # The question counts twice: it is worded the way customers ask.
        self.counts = [Counter(tokens(one.question) * 2 + tokens(one.answer)) for one in articles]
        self.mean_length = sum(counts.total() for counts in self.counts) / len(articles)
        holders = Counter(token for counts in self.counts for token in counts)
        self.rarity = {t: math.log(1 + (len(articles) - n + 0.5) / (n + 0.5)) for t, n in holders.items()}

    def search(self, query: str) -> list[Article]:
        wanted = set(tokens(query))
        hits = []
        for article, counts in zip(self.articles, self.counts, strict=True):
            damping = K1 * (1 - B + B * counts.total() / self.mean_length)
            score = sum(
                self.rarity[t] * n * (K1 + 1) / (n + damping) for t, n in counts.items() if t in wanted
            )
            if score:
                hits.append(article.model_copy(update={"score": round(score, 3)}))
        return sorted(hits, key=lambda article: -article.score)


ENTRIES = yaml.safe_load(Path(__file__).with_name("faq.yaml").read_bytes())
INDEX = Index([Article(id=entry["id"], **entry[language]) for entry in ENTRIES for language in ("en", "zh")])


@agent.capability(
    "faq.search",
    examples=[
        "how do I get an invoice",
        "which payment methods do you accept",
        "how long is the warranty",
        "I forgot my password",
        "can I pay by credit card",
        "how do I change my delivery address",
        "do you repair things for free",
        "I need a receipt for my company",
        "I can't sign in to my account",
        "from what amount is shipping free",
        "怎么开发票",
        "支持哪些付款方式",
        "保修期是多久",
        "我忘记密码了",
        "能用信用卡付款吗",
        "收货地址怎么改",
        "维修要收费吗",
        "公司报销需要发票",
        "账号登录不上去",
        "满多少包邮",
    ],
)
async def search(
    query: Annotated[str, Field(min_length=1, max_length=10_000)], limit: Annotated[int, Field(ge=1)] = 3
) -> Found:
    """Answer a question about the shop's rules from its FAQ: invoices, payment, warranty, accounts."""
    return Found(articles=INDEX.search(query)[:limit])
