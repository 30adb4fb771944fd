"""The live page in a real browser."""

import itertools
import json
import re
import shutil
import signal

import pytest
from drawings import encoded, photo, saved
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
    flags += ["--threads", 1, "--root-path", "/llm", "--prefill-budget", 4]
    with serving(tiny, *flags, before=SLOW, key="k") as server:
        yield server


def test_the_feed_needs_the_key_and_has_no_text(locked):
    assert locked.http.get("/live", headers={"Authorization": ""}).status_code == 401
    with locked.http.stream("GET", "/live") as response:
        frames = map(json.loads, response.iter_lines())
        next(frames)
        locked.post(C, prompt="a secret", max_tokens=3)
        frame = next(frame for frame in frames if frame["steps"])
        ends = itertools.chain(frame["steps"], (step for f in frames for step in f["steps"]))
        assert next(filter(None, (step["sampled"] for step in ends))) == [
            frame["steps"][0]["work"][0][1]
        ]
    assert frame["steps"][0]["work"][0][2:] == ["prefill", 4] and "secret" not in json.dumps(frame)


def test_the_feed_marks_only_the_pages_own_requests(locked):
    with locked.http.stream("GET", "/live") as response:
        frames = map(json.loads, response.iter_lines())
        seed, marks = next(frames)["seeds"][0], {}
        locked.post(C, prompt="other", max_tokens=2, seed=7)
        locked.post(C, prompt="own", max_tokens=2, seed=seed, n=2)
        while len(marks) < 2:
            marks |= {mark.pop("request"): mark for mark in next(frames)["marked"]}
    own = {"seed": seed, "read": 3, "prompt": 3, "limit": 2}
    assert [marks[request] for request in sorted(marks)] == [own | {"choice": n} for n in (0, 1)]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert not errors


def press(page, name):
    page.get_by_role("button", name=name).click()


def enter(page, url, key="k"):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    press(page, "Connect")


def ask(page, limit, prompt="Hi", button="Ask"):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Token limit").fill(str(limit))
    press(page, button)
    cards = page.locator("article")
    return cards.last if button == "Ask" else cards


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_a_burst_shows_in_lanes_and_cards_behind_a_prefix(locked, page, width):
    urls, base = [], f"{locked.url}/llm/"
    page.set_viewport_size({"width": width, "height": 640})
    page.on("request", lambda request: urls.append(request.url))
    enter(page, base)
    expect(page.locator("#running")).to_have_text("0 / 5")
    expect(page.locator("#about")).to_have_text(re.compile(", 1 thread$"))
    expect(page.get_by_role("option")).to_have_text(["m", "<img src=x>"])
    for control in page.locator("#ask :is(button, input, textarea)").all():
        box = control.bounding_box()
        assert box["height"] >= 44 and box["y"] + box["height"] < 640
    assert not page.evaluate(COLOURED)
    cards = ask(page, 40, button="Burst")
    eventually(lambda: page.evaluate(COLOURED))
    expect(page.locator("#stop")).to_be_disabled()
    expect(cards.locator("b[style]")).to_have_text(
        list("ABCDEFGHIJKL")
    )  # each has its lane's colour
    expect(cards.filter(has_text="Cut off at 10 tokens")).not_to_have_count(0)
    assert sum(map(bool, cards.locator("p").all_text_contents())) >= 11
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(url.startswith(base) for url in urls)


@pytest.mark.slow
def test_a_client_among_others_sees_its_own_lanes(tiny, page):
    flags = ["--named-key", "ann=a,bob=b", "--slots", 5, "--prefill-budget", 4]
    with serving(tiny, *flags, before=SLOW, key="a") as server:
        with server.connect(C, prompt="a", max_tokens=1000, ignore_eos=True, stream=True) as other:
            assert other.recv(100)
            enter(page, server.url, "b")
            expect(page.locator("#about")).to_contain_text("your requests only")
            expect(page.locator("#running")).to_have_text("0 / 5")
            expect(page.locator("#kv")).to_have_text("\N{EN DASH}")
            assert not page.evaluate(COLOURED)
        card = ask(page, 9, "x" * 800)
        expect(card).to_contain_text(re.compile(r"Reading 8\d\d tokens"))
        eventually(lambda: page.evaluate(COLOURED))


@pytest.mark.slow
def test_a_wrong_key_is_called_wrong_and_a_right_one_is_kept(locked, page):
    for key in ("x", "é", "鍵"):
        enter(page, locked.url, key)
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    enter(page, locked.url)
    expect(page.locator("#running")).to_have_text("0 / 5")
    page.reload()
    expect(page.locator("#running")).to_have_text("0 / 5")
    expect(page.get_by_label("API key")).to_be_hidden()


@pytest.mark.slow
def test_one_question_shows_its_progress_its_cut_and_its_error(locked, page):
    enter(page, locked.url)
    expect(ask(page, 1).locator("header")).to_have_text("ACut off at 1 token")
    expect(ask(page, 5, "<b>" * 9000)).to_contain_text("the prompt is too long")
    card = ask(page, 100, "x" * 800)
    expect(card).to_contain_text(re.compile(r"Read \d+ of 8\d\d tokens"))
    press(page, "Stop")
    expect(card).to_contain_text("Stopped")
    eventually(locked.idle)


@pytest.mark.slow
def test_a_chosen_picture_goes_with_the_prompt(stored, page):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": saved(photo(60, 40))}
    with serving(stored("smolvlm"), "--api-key", "k", key="k") as server:
        enter(page, server.url)
        page.get_by_label("Pictures").set_input_files(file)
        with page.expect_response("**/chat/completions") as asked:
            ask(page, 2)
        assert asked.value.ok
        assert encoded(file["buffer"]) in asked.value.request.post_data


@pytest.mark.slow
def test_a_card_follows_its_text_and_shows_it_as_text(locked, page):
    chunk = {"choices": [{"index": 0, "delta": {"content": "<b>line</b>\n"}}]}
    stream = f"data: {json.dumps(chunk)}\n\n" * 99
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream))
    enter(page, locked.url)
    text = ask(page, 5).filter(has_text="The connection was lost").locator("p")
    expect(text).to_contain_text("<b>line</b>")
    assert text.evaluate(
        "p => p.scrollTop > 0 && p.scrollHeight - p.scrollTop - p.clientHeight < 2"
    )


@pytest.mark.slow
def test_the_reader_chooses_among_models_and_sees_a_refusal_as_sent(locked, page):
    listed = [{"id": "a/b c", "task": "embed"}, {"id": "<img src=x>"}, {"id": "m"}]
    refusal = {"error": {"message": "32 live pages are open"}}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": listed}))
    page.route(
        re.compile("model=a%2Fb%20c$"), lambda route: route.fulfill(status=429, json=refusal)
    )
    enter(page, locked.url)
    expect(page.get_by_label("Model")).to_have_value("<img src=x>")
    page.get_by_label("Model").select_option("m")
    with page.expect_request("**/chat/completions") as sent:
        ask(page, 1)
    assert sent.value.post_data_json["model"] == "m"
    page.get_by_label("Model").select_option("a/b c")
    expect(page.get_by_role("alert")).to_have_text("32 live pages are open")
    listed[2]["task"] = "rerank"
    page.get_by_label("Model").select_option("m")
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()
    expect(page.get_by_role("button", name="Ask")).to_be_hidden()
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
def test_a_follow_up_carries_the_turns_that_were_answered(locked, page):
    def sent(prompt):
        with page.expect_request("**/chat/completions") as request:
            ask(page, 5, prompt)
        expect(page.get_by_role("button", name="Ask")).to_be_enabled()
        return [message["content"] for message in request.value.post_data_json["messages"]]

    def reply(route):
        if route.request.post_data_json["messages"][-1]["content"] == "refused":
            return route.fulfill(status=400, json={"error": {"message": "no"}})
        choice = {"index": 0, "delta": {"content": "Yes"}, "finish_reason": "stop"}
        route.fulfill(body=f"data: {json.dumps({'choices': [choice]})}\n\n")

    page.route("**/chat/completions", reply)
    enter(page, locked.url)
    assert (sent("<i>one"), sent("refused")) == (["<i>one"], ["<i>one", "Yes", "refused"])
    assert sent("two") == ["<i>one", "Yes", "two"]
    expect(page.locator("article h2")).to_have_text(["<i>one", "refused", "two"])
    press(page, "New")
    assert sent("three") == ["three"]
    expect(page.locator("article")).to_have_count(1)


@pytest.mark.slow
def test_an_embedder_and_a_reranker_compare_texts(stored, page):
    with serving(stored("bert-mean"), others=[stored("bert-pairs")]) as server:
        names = [model["id"] for model in server.http.get("/v1/models").json()["data"]]
        page.goto(server.url)
        expect(page.locator("#loaded")).to_have_text(f"Loaded: {', '.join(names)}")
        page.get_by_label("Texts").fill("a cab\n<b>other\n\na cab")
        press(page, "Compare")
        scores = page.locator("#scores li")
        expect(scores).to_have_text(["1.000 · a cab", re.compile(r"\d · <b>other$")])
        page.get_by_label("Model").select_option(names[1])
        expect(scores).to_have_count(0)
        with page.expect_response("**/v1/rerank") as reranked:
            press(page, "Compare")
        best = reranked.value.json()["results"][0]["relevance_score"]
        expect(scores.first).to_contain_text(f"{best:.3f}")


@pytest.mark.slow
def test_the_key_prompt_notices_that_the_server_has_gone(tiny, page):
    with serving(tiny, "--api-key", "k", key="k") as server:
        enter(page, server.url, "x")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


@pytest.mark.slow
def test_the_longest_gap_is_a_requests_and_not_a_steps(locked, page):
    with locked.http.stream("GET", "/live") as response:
        frame = json.loads(next(response.iter_lines()))
    steps = [
        {"start": end - 0.1, "end": end, "work": [], "output": 1, "sampled": [request]}
        for end, request in ((1, 0), (1.1, 1), (1.2, 1), (8, 0))
    ]
    page.goto(locked.url)
    absorb = "frame => (absorb(frame), document.getElementById('longest').textContent)"
    assert page.evaluate(absorb, frame | {"now": 8, "steps": steps}) == "7.0 s"


@pytest.mark.slow
def test_a_hung_or_dead_server_is_reported_and_found_again(tiny, page):
    alert, running = page.get_by_role("alert"), page.locator("#running")
    with serving(tiny, "--slots", 2, before=SLOW) as server:
        page.goto(server.url)
        cards = ask(page, 900, button="Burst")
        expect(running).to_have_text("2 / 2")
        server.process.send_signal(signal.SIGSTOP)
        expect(alert).to_contain_text("does not answer")
        expect(running).to_have_text("\N{EN DASH}")
        server.process.send_signal(signal.SIGCONT)
        expect(alert).to_be_hidden()
    expect(alert).to_contain_text("cannot be reached")
    expect(cards.last).to_contain_text("The connection was lost")
    with serving(tiny, "--slots", 3, "--port", server.port):
        expect(running).to_have_text("0 / 3")
        expect(page.get_by_role("button", name="Ask")).to_be_enabled()
