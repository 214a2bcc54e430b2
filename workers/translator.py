"""Streams a translation from any OpenAI-compatible chat endpoint.

Set LLM_BASE_URL (ending in /v1) and LLM_MODEL, and LLM_API_KEY if the endpoint wants one.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated

import httpx
from pydantic import BaseModel, Field, HttpUrl, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from reach_mq import Agent, Context, Fail, ReachError, Retry

PROPER_STOPS = ("stop", "eos")  # some hosts of open models give the second


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
    )

    base_url: HttpUrl = Field(validation_alias="LLM_BASE_URL")
    model: str = Field(validation_alias="LLM_MODEL")
    api_key: SecretStr | None = Field(None, validation_alias="LLM_API_KEY")


class Translation(BaseModel):
    text: str


@asynccontextmanager
async def connect() -> AsyncIterator[tuple[httpx.AsyncClient, str]]:
    try:
        settings = Settings()
    except ValidationError as error:
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise ReachError("invalid_config", f"{problems}. Check the environment and `.env`.") from None
    key = settings.api_key
    headers = {"Authorization": f"Bearer {key.get_secret_value().strip()}"} if key else {}
    async with httpx.AsyncClient(base_url=str(settings.base_url), headers=headers, timeout=60) as http:
        yield http, settings.model


agent = Agent("translator", version="1.0.0", lifespan=connect)


def is_transient(error: BaseException) -> bool:
    """httpx's errors are no ConnectionError or TimeoutError, so none is retried unless named here."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 408 or error.response.is_server_error
    return isinstance(error, httpx.TransportError)


def seconds_to_wait(response: httpx.Response) -> float | None:
    header = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return min(86_400, max(0, float(header)))
    with suppress(ValueError, TypeError):
        return min(86_400, max(0, (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()))
    return None


class RateLimited(Retry):
    """The endpoint answered 429."""


def check_status(response: httpx.Response) -> None:
    wait = seconds_to_wait(response)
    if response.status_code == 429:
        raise RateLimited(after=wait)
    if response.is_server_error and wait is not None:
        raise Retry(after=wait)
    response.raise_for_status()


async def lines(response: httpx.Response) -> AsyncIterator[str]:
    """Unlike httpx's `aiter_lines`, this does not break at U+2028, which JSON may hold unescaped."""
    rest = ""
    async for text in response.aiter_text():
        *whole, rest = (rest + text).split("\n")
        for line in whole:
            yield line
    yield rest


async def event_data(response: httpx.Response) -> AsyncIterator[str]:
    """The data of each server-sent event."""
    async for line in lines(response):
        field, _, data = line.partition(":")
        if field == "data":
            yield data


async def pieces(response: httpx.Response) -> AsyncIterator[str]:
    """The text in a stream of server-sent chat chunks."""
    async for data in event_data(response):
        if data.strip() == "[DONE]":
            break
        chunk = json.loads(data)
        if "error" in chunk:
            raise ConnectionError("The model reported an error in mid-stream.")
        for choice in chunk.get("choices", ()):
            delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
            if delta.get("refusal") or reason == "refusal":
                raise Fail("TRANSLATION_REFUSED", "The model refused to translate this text.")
            if piece := delta.get("content"):
                yield piece
            if reason in PROPER_STOPS:
                return
            if reason == "error":
                raise ConnectionError("The model reported an error in mid-stream.")
            if reason:
                raise Fail("TRANSLATION_CUT_SHORT", f"The model stopped early: {reason}.")
    raise ConnectionError("The stream ended before the translation did.")


@agent.capability(
    "text.translate",
    retry_on=is_transient,
    text_param="text",
    examples=[
        "translate this into English",
        "how do you say that in French",
        "把这段话翻译成英文",
        "这句日语是什么意思",
    ],
)
async def translate(
    text: str, ctx: Context, to: Annotated[str, Field(pattern=r"^[\w ()-]{1,40}$")] = "English"
) -> Translation:
    """Translate a text into another language, streaming it as it is written."""
    http, model = ctx.state
    messages = [
        {"role": "system", "content": f"Translate the user's message into {to}. Write only the translation."},
        {"role": "user", "content": text},
    ]
    request = {"model": model, "messages": messages, "stream": True}
    written = []
    async with http.stream("POST", "chat/completions", json=request) as response:
        check_status(response)
        async for piece in pieces(response):
            written.append(piece)
            await ctx.emit(piece)
    return Translation(text="".join(written))
