"""The live page in a real browser."""

import json
import shutil

import pytest
from helpers import eventually
from playwright.sync_api import expect, sync_playwright
from servers import SLOW, C, serving

COLOURED = """() => {
  const canvas = document.getElementById("lanes");
  const data = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  return data.some((red, i) => i % 4 == 0 && Math.abs(red - data[i + 2]) > 100);
}"""


@pytest.fixture(scope="module")
def locked(tiny):
    flags = ["--api-key", "k", "--slots", 5, "--served-model-name", "<img src=x>"]
    with serving(tiny, *flags, before=SLOW, key="k") as server:
        yield server


def test_the_feed_needs_the_key_and_has_no_text(locked):
    assert locked.http.get("/live", headers={"Authorization": ""}).status_code == 401
    with locked.http.stream("GET", "/live") as response:
        frames = map(json.loads, response.iter_lines())
        next(frames)
        locked.post(C, prompt="a secret", max_tokens=3)
        frame = next(frame for frame in frames if frame["steps"])
    assert frame["steps"][0]["work"][0][2:] == ["prefill", 8] and "secret" not in json.dumps(frame)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_a_burst_shows_in_the_lanes(locked, width):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, urls, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(locked.url)
        page.get_by_label("API key").fill("k")
        page.get_by_role("button", name="Connect").click()
        expect(page.locator("#running")).to_have_text("0 / 5", timeout=30000)
        assert not page.evaluate(COLOURED)
        page.get_by_role("button", name="Send a burst").click()
        eventually(lambda: page.evaluate(COLOURED))
        expect(page.locator("#send")).to_be_enabled(timeout=60000)
        assert sum(map(bool, page.locator("#answers p").all_text_contents())) >= 11
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert all(url.startswith(locked.url) for url in urls) and not errors
