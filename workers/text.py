"""Extractive summaries and keywords, in English and Chinese, from word counts alone."""

import math
import re
from collections import Counter
from typing import Annotated

from pydantic import BaseModel, Field

from reach_mq import Agent

agent = Agent("text", version="1.0.0")

Document = Annotated[str, Field(min_length=1, max_length=500_000)]

COMMON_ENGLISH = re.compile(
    "a|about|after|all|also|an|and|any|are|as|at|be|because|been|before|but|by|can|could|did|do|does|each|"
    "every|for|from|had|has|have|he|her|his|how|i|if|in|into|is|it|its|may|more|most|my|no|not|of|on|one|"
    "only|or|other|our|out|she|should|so|some|such|than|that|the|their|them|then|there|these|they|this|to|"
    "until|up|very|was|we|were|what|when|where|which|while|who|will|with|would|you|your"
)
COMMON_CHINESE = re.compile(
    "我们|你们|他们|它们|这个|那个|这些|一个|可以|因为|所以|但是|如果|已经|没有|以及|或者|通过|"
    "[的了是和与把被也都就很又而在从这那我你他她它吗呢吧]"
)
WORD = re.compile(r"([\u4e00-\u9fff]+)|([^\W\d_\u4e00-\u9fff][^\W\u4e00-\u9fff]+)")
SENTENCE_END = re.compile(r"(?<=[。！？])(?![”’」])|(?<=[。！？][”’」])|(?<=[.!?])\s+(?![a-z\s])|\n\r?\n")


class Summary(BaseModel):
    summary: str
    sentences: list[str]


class Keywords(BaseModel):
    keywords: list[str]


def terms(text: str) -> list[str]:
    """The words that carry meaning. Chinese has no spaces, so each run of 2 to 4 characters may be one."""
    found = []
    for chinese, word in WORD.findall(COMMON_CHINESE.sub(" ", text.casefold())):
        if word and not COMMON_ENGLISH.fullmatch(word):
            found.append(word)
        for size in (2, 3, 4):
            found += (chinese[start : start + size] for start in range(len(chinese) - size + 1))
    return found


@agent.capability(
    "text.summarize",
    examples=[
        "summarize this article",
        "give me the gist of this report",
        "总结一下这篇文章",
        "帮我写个摘要",
    ],
)
def summarize(text: Document, sentences: Annotated[int, Field(ge=1)] = 3) -> Summary:
    """Shorten a document to its key sentences."""
    parts = (" ".join(part.split()) for part in SENTENCE_END.split(text))
    candidates = {sentence: set(terms(sentence)) for sentence in parts if sentence}
    spread = Counter(term for found in candidates.values() for term in found)

    def centrality(sentence: str) -> float:
        found = candidates[sentence]
        return sum(spread[term] - 1 for term in found) / math.sqrt(len(found) + 1)

    best = set(sorted(candidates, key=centrality, reverse=True)[:sentences])
    chosen = [sentence for sentence in candidates if sentence in best]
    return Summary(summary=re.sub("(?<=[。！？]) ", "", " ".join(chosen)), sentences=chosen)


@agent.capability(
    "text.keywords",
    examples=[
        "extract the keywords",
        "which terms matter most in this text",
        "提取关键词",
        "给这段话打几个标签",
    ],
)
def keywords(text: Document, count: Annotated[int, Field(ge=1, le=100)] = 5) -> Keywords:
    """Find the terms that a document is about, most frequent first."""
    counts = Counter(terms(text))
    chosen: list[str] = []
    taken: set[str] = set()
    # Among equally frequent terms the longest wins, so 消息队列 is chosen and its piece 息队 is not.
    for term in sorted(counts, key=lambda term: (-counts[term], -len(term))):
        pieces = set(terms(term))
        if not pieces & taken:
            chosen.append(term)
            taken |= pieces
        if len(chosen) == count:
            break
    return Keywords(keywords=chosen)
