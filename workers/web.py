"""Reads a web page's text. It fetches whatever URL it is given, so offer it to trusted callers only."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from html.parser import HTMLParser

import httpx

from reach_mq import Agent, Context, Fail

MAX_PAGE_LENGTH = 2_000_000


@asynccontextmanager
async def connections() -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(follow_redirects=True, timeout=10) as client:
        yield client


agent = Agent("web", version="1.0.0", lifespan=connections)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.is_server_error
    return isinstance(error, httpx.TransportError)


class Words(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):
            self.found += data.split()


@agent.capability(
    "web.read", timeout=30, retries=2, backoff=[0.5, 1], retry_on=is_transient, text_param=False
)
async def read(url: str, ctx: Context) -> str:
    """Fetch a web page and give its text."""
    words = Words()
    async with ctx.state.stream("GET", url) as response:
        response.raise_for_status()
        size = 0
        async for text in response.aiter_text():
            if (size := size + len(text)) > MAX_PAGE_LENGTH:
                raise Fail("PAGE_TOO_LARGE", f"The page has more than {MAX_PAGE_LENGTH:,} characters.")
            words.feed(text)
    words.close()
    return " ".join(words.found)
