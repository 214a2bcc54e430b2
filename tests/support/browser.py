"""The system's Chromium, signed in to a console."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

TOKEN = "open-sesame"
# The first has no interface of its own, and takes half the work.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WAIT = 60_000
expect.set_options(timeout=WAIT)


@asynccontextmanager
async def chromium():
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if not program:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "no Chromium on PATH: browser test left out"
        )
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        await browser.close()


@asynccontextmanager
async def signed_in(browser, url, token=TOKEN, **options):
    """A page with cookies of its own. It says yes to every question, and lists them in `page.questions`.

    Afterwards: it met no script error, and asked no other host.
    """
    context = await browser.new_context(base_url=url, **options)
    context.set_default_timeout(WAIT)
    page, trouble = await context.new_page(), []
    page.questions = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and trouble.append(message))
    page.on("request", lambda request: request.url.startswith(url) or trouble.append(request.url))
    page.on("dialog", lambda dialog: page.questions.append(dialog.message) or dialog.accept())
    await sign_in(page, token)
    yield page
    await context.close()
    assert not trouble


async def sign_in(page, token=TOKEN):
    await page.goto("/")
    await page.get_by_label("Token").fill(token)
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.get_by_role("heading", name="Overview")).to_be_visible()


@asynccontextmanager
async def browsing(served):
    async with chromium() as browser, signed_in(browser, served.url) as page:
        yield page


async def updated(page):
    """Until the page has updated itself once, with what is true from now on."""
    for _ in range(2):  # It asks again only when it has applied the answer before.
        await page.wait_for_event("request", lambda request: request.resource_type == "fetch")


async def shows(page, *texts):
    for text in texts:
        await expect(page.locator("main")).to_contain_text(text)


async def press(scope, name):
    await scope.get_by_role("button", name=name, exact=True).click()


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)
