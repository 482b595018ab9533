"""The playground in headless Chromium. Set PLAYGROUND_SCREENSHOT to a path to keep a picture."""

import os

import pytest
from playwright.sync_api import expect

from support.browser import browser_page
from support.names import SMOL, S
from support.oracle import oracle

MARKUP = "<img src=x onerror=alert(1)>"
COLOURS_ON_CANVAS = """() => {
  const canvas = document.getElementById("timeline");
  const area = canvas.getContext("2d").getImageData(140, 0, canvas.width - 140, canvas.height);
  return new Set(new Uint32Array(area.data.buffer).filter((pixel) => pixel >>> 24 === 255)).size;
}"""


@pytest.mark.only_on("embedded", "djl-rolling")
def test_prompts_stream_and_the_timeline_shows_who_shared_each_step(server):
    with browser_page() as page:
        fetched, problems = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", problems.append)
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text(SMOL)
        answers, send = page.locator("#answers li"), page.get_by_role("button", name="Send")

        page.fill("#tokens", "40")
        send.click()
        expect(answers.first).to_contain_text("Paris", timeout=30_000)
        page.fill("#prompts", "Water boils at\nThe largest planet is")
        page.fill("#tokens", "16")
        send.click()
        expect(answers.filter(has_text="in a batch of up to")).to_have_count(5, timeout=60_000)
        assert answers.nth(2).text_content().startswith(S + oracle(SMOL).text(S, max_new_tokens=40))
        expect(page.locator("#summary")).to_contain_text("inputs in one")
        page.wait_for_function(f"({COLOURS_ON_CANVAS})() >= 2")
        if path := os.environ.get("PLAYGROUND_SCREENSHOT"):
            page.wait_for_timeout(500)
            page.screenshot(path=path, full_page=True)

        page.fill("#prompts", MARKUP)
        page.fill("#tokens", "99999")
        send.click()
        expect(answers.first).to_contain_text(MARKUP)
        expect(answers.first).to_contain_text("limit of 8192 tokens")
        assert page.locator("img").count() == 0
    assert not problems
    assert all(url.startswith(server.url) for url in fetched)
