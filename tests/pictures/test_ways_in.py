"""One picture is one prompt, whichever way it comes in."""

import json
from dataclasses import replace
from weakref import WeakSet

import pytest
from apis import CHAT, Api
from checkpoints import edited
from drawings import data_url, encoded, photo, saved, scan, typeset
from helpers import answer, greedy
from scripts import scripted
from seeing import IMAGE, asking
from servers import serving

from chairlift import LLM, RequestError
from chairlift.chat.gallery import MAX_PICTURES
from chairlift.cli import main
from chairlift.inputs.processor import InputProcessor
from chairlift.loading.describing import describe
from chairlift.models.model import load_model

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PICTURE = photo(60, 40)
PNG = saved(PICTURE)
URL, BASE64 = data_url(PNG), encoded(PNG)
TEXT = {"type": "text", "text": "What?"}
CHAT_PART = {"type": "image_url", "image_url": {"url": URL}}
INPUT_PART = {"type": "input_image", "image_url": URL}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}


def api_of(folder, context=1024, **more):
    return Api({InputProcessor(describe(load_model(folder), context, **more)): ()})


@pytest.fixture(scope="module")
def api(stored):
    return api_of(stored("qwen3_vl"))


def prompt(api, path, messages, **more):
    field = "input" if path == RESPONSES else "messages"
    (request,) = api.open(path, {field: messages, "max_tokens": 1, **more}).requests
    return request.tokens, [(tile.start, tile.digest) for tile in request.tiles]


def text(api, path, messages):
    return api.models.resolve(None).inputs.detokenize(prompt(api, path, messages)[0])


def file_parts(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(data)}
    return {
        CHAT: {"type": "file", "file": {"file_data": data_url(data, "application/pdf")}},
        RESPONSES: {"type": "input_file", "file_data": data_url(data, "application/pdf")},
        MESSAGES: {"type": "document", "source": source},
    }


def test_every_api_gives_the_same_prompt(api):
    expected = prompt(api, CHAT, asking(CHAT_PART, TEXT))
    assert len(expected[1]) == 1 and text(api, CHAT, asking(CHAT_PART, TEXT)).count("\n") == 0
    wrapped = "\n".join(BASE64[i : i + 76] for i in range(0, len(BASE64), 76)).rstrip("=")
    for path, messages in [
        (CHAT, asking({"type": "image_url", "image_url": URL}, TEXT)),
        (CHAT, [{"role": "user", "content": "What?", "images": [wrapped]}]),
        ("/api/chat", [{"role": "user", "content": "What?", "images": [BASE64]}]),
        (RESPONSES, asking(INPUT_PART, {"type": "input_text", "text": "What?"})),
        (MESSAGES, asking(BLOCK, TEXT)),
        *((path, asking(part, TEXT)) for path, part in file_parts(PNG).items()),
    ]:
        assert prompt(api, path, messages) == expected
    assert api.tokenize({"messages": asking(CHAT_PART, TEXT)})["tokens"] == expected[0]
    counted = api.open(f"{MESSAGES}/count_tokens", {"messages": asking(BLOCK, TEXT)})
    assert counted == {"input_tokens": len(expected[0])}
    assert prompt(api, "/api/generate", None, prompt="What?", images=[BASE64]) == expected
    assert "vision" in api.open("/api/show", {})["capabilities"]


def test_a_tools_result_may_be_a_picture(api):
    ask, call = {"role": "user", "content": "Look"}, {"name": "look", "arguments": "{}"}
    histories = {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": [CHAT_PART]},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": [INPUT_PART]},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]},
            *asking({"type": "tool_result", "tool_use_id": "c", "content": [BLOCK]}),
        ],
    }
    first, *others = (prompt(api, path, [ask, *rest]) for path, rest in histories.items())
    assert others == [first] * 2 and first[0][first[1][0][0]] == IMAGE


def test_a_stored_response_keeps_its_picture(api):
    padded = {"type": "input_image", "image_url": data_url(PNG + bytes(7 * 2**20))}
    writer = api.open(RESPONSES, {"input": asking(padded)})
    (request,) = writer.requests
    assert writer.held_bytes > 7 * 2**20
    writer.absorb(scripted(request, writer.model.tokenizer, [65, 256]))
    tiles = prompt(api, RESPONSES, "And?", previous_response_id=writer.reply()["id"])[1]
    assert tiles == [(tile.start, tile.digest) for tile in request.tiles]


def test_a_pdf_gives_its_text_to_any_model_and_its_scans_to_one_that_sees(api, tiny):
    blind = api_of(tiny)
    for path, part in file_parts(typeset("Total: 12.50", "Thanks")).items():
        for each in (api, blind):
            assert "Total: 12.50\n\nThanks\nWhat?" in text(each, path, asking(part, TEXT))
    for path, part in file_parts(scan(PICTURE, photo(40, 60))).items():
        assert len(prompt(api, path, asking(part, TEXT))[1]) == 2
        with pytest.raises(RequestError, match="a PDF that has no text, and only text is"):
            prompt(blind, path, asking(part, TEXT))


def test_a_pdf_gives_what_is_filled_into_it(api):
    entries = [
        "/Subtype /Widget /FT /Tx /T (f1) /TU (Total) /V (12.50)",
        "/Subtype /Widget /FT /Tx /T (Name) /V (Ada)",
        "/Subtype /Widget /FT /Tx /T (Empty)",
        "/Subtype /FreeText /Contents (Paid)",
    ]
    for printed in ("Invoice", ""):
        part = file_parts(typeset(printed, annotations=entries))[CHAT]
        expected = f"{printed}\nTotal: 12.50\nName: Ada\nPaid\nWhat?".lstrip()
        assert expected in text(api, CHAT, asking(part, TEXT))


def test_a_scanners_stamp_is_not_taken_for_the_page(api, tiny):
    messages = asking(file_parts(typeset("Scanned by us", over_picture=True))[CHAT], TEXT)
    assert len(prompt(api, CHAT, messages)[1]) == 1
    with pytest.raises(RequestError, match="a PDF that has no text"):
        prompt(api_of(tiny), CHAT, messages)


def test_low_detail_never_raises_a_models_limit(stored):
    api, low = api_of(stored("gemma4-vision")), {"url": URL, "detail": "low"}
    expected = prompt(api, CHAT, asking(CHAT_PART))
    assert prompt(api, CHAT, asking(CHAT_PART | {"image_url": low})) == expected


def test_a_bad_picture_is_refused_when_asked_about_and_a_note_afterwards(api, tmp_path):
    (path := tmp_path / "local.png").write_bytes(PNG)
    for url, cause in [
        (data_url(PNG[:300]), "is damaged"),
        ("data:image/png;base64,!!", "nor valid base64"),
        ("https://example.com/a.png", "--fetch-images"),
        (path.as_uri(), "where nothing is read"),
        (str(path), "base64|is not JPEG"),
        (7, "is 7: give a path"),
    ]:
        for part in (
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "image", "path": url},
        ):
            with pytest.raises(
                RequestError, match=rf"messages\[0\] has a picture that .*({cause})"
            ):
                prompt(api, CHAT, asking(part, TEXT))
        history = [*asking(part, TEXT), {"role": "assistant", "content": "?"}, *asking(TEXT)]
        assert "[a picture is left out" in text(api, CHAT, history)
    for part in ({"type": "input_image", "file_id": "f"}, {"type": "input_audio", "data": BASE64}):
        with pytest.raises(RequestError, match=f"'{part['type']}'.*which is not supported"):
            prompt(api, RESPONSES, asking(part))


def test_pictures_have_limits(api, stored):
    small = api_of(stored("qwen3_vl"), max_image_tokens=1)
    assert prompt(small, CHAT, asking(*[CHAT_PART] * MAX_PICTURES))[0].count(IMAGE) == MAX_PICTURES
    with pytest.raises(RequestError, match=f"over {MAX_PICTURES} pictures"):
        prompt(small, CHAT, asking(*[CHAT_PART] * (MAX_PICTURES + 1)))
    with pytest.raises(RequestError, match="lower max_image_tokens") as error:
        prompt(api, CHAT, asking(*[CHAT_PART] * 30))
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(RequestError, match="cannot be truncated"):
        prompt(api, CHAT, asking(CHAT_PART), truncate_prompt_tokens=9)

    large = api_of(stored("gemma4-vision"), max_image_tokens=560)
    parts = ({"type": "image_url", "image_url": {"url": URL, "detail": d}} for d in ("low", "high"))
    low, high = (prompt(large, CHAT, asking(part))[0].count(IMAGE) for part in parts)
    assert low <= 256 < 500 < high <= 560


def test_a_template_that_takes_only_parts_or_only_text(stored, tmp_path):
    loop = "{% for m in messages %}<{{ m.role }}>BODY;{% endfor %}<assistant>"
    bodies = [
        "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}",
        "{{ m.content + '' }}",
    ]
    messages = [{"role": "system", "content": "Be brief"}, *asking(TEXT, CHAT_PART, TEXT)]
    expected = prompt(api_of(folder := edited(stored("smolvlm"), tmp_path)), CHAT, messages)
    for body in bodies:
        (folder / "chat_template.jinja").write_text(loop.replace("BODY", body))
        assert prompt(api_of(folder), CHAT, messages) == expected


def test_a_tower_that_is_not_implemented_is_refused_by_name(stored, tmp_path):
    folder = edited(stored("smolvlm"), tmp_path, model_type="mistral3")
    with pytest.raises(RequestError, match=r"only text is supported: .*tower of 'mistral3'"):
        prompt(api_of(folder), CHAT, asking(CHAT_PART))


def test_chat_checks_every_picture_first_and_holds_only_a_few(stored, monkeypatch):
    prompts = [asking(photo(60 + n, 40), "What?") for n in range(16)]
    params, alive, counts = greedy(1, logprobs=0), WeakSet(), []
    with LLM(stored("smolvlm"), threads=1) as llm:
        expected, make = llm.chat(prompts, params), llm.inputs.request

        def counting(*arguments, **keywords):
            alive.add(request := make(*arguments, **keywords))
            counts.append(len(alive))
            return request

        monkeypatch.setattr(llm.inputs, "request", counting)
        monkeypatch.setattr("chairlift.llm.llm.PIXELS_AHEAD", 1)
        monkeypatch.setattr("chairlift.engine.session.PIXELS_AHEAD", 1)
        assert [*map(answer, llm.chat(prompts, params))] == [*map(answer, expected)]
        assert max(counts) <= 8
        steps = llm.stats.steps
        with pytest.raises(RequestError) as caught:
            llm.chat([*prompts, asking(PNG[:40], "What?")], params)
        assert caught.value.index == 16 and llm.stats.steps == steps


def test_the_library_and_the_commands(stored, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "a picture.png").write_bytes(PNG)
    folder, params = stored("smolvlm"), greedy(5, logprobs=0)
    forms = [
        *(asking(source, "What?") for source in (path, PNG, PICTURE)),
        *(
            asking({"type": "image", "image": s}, TEXT)
            for s in (path, str(path), PNG, PICTURE, URL)
        ),
        asking({"type": "image", "path": str(path)}, TEXT),
        [{"role": "user", "content": "What?", "images": [str(path)]}],
    ]
    with LLM(folder) as llm:
        first, *others = llm.chat(forms, params)
        assert [answer(each) for each in others] == [answer(first)] * len(others)
        assert llm.tokenize(forms[0]) == first.prompt_token_ids
        assert "".join(delta.text for delta in llm.stream(forms[0], params)) == first.text
        with pytest.raises(RequestError, match=r"cannot be read from .*No such file"):
            llm.chat([asking(tmp_path / "none.png")], replace(params, max_tokens=1))

    flags = ["--model", str(folder), "--image", str(path), "--max-tokens=5", "--temperature=0"]
    (typed := tmp_path / "typed").write_text("What?\nAnd?\n")
    monkeypatch.setattr("sys.stdin", typed.open())
    assert main(["generate", "What?", "--json", *flags]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["choices"][0]["token_ids"] == first.token_ids
    assert main(["chat", *flags]) == 0
    notes = [line for line in capsys.readouterr().err.splitlines() if "tokens in" in line]
    assert notes[0].startswith(f"[{len(first.prompt_token_ids)} tokens in, 0 of")
    assert " 0 of" not in notes[1]


@pytest.mark.slow
def test_a_server_takes_ten_phone_photos_and_bounds_the_pixels_that_it_holds(stored):
    photos = [saved(photo(4000, 3000), "JPEG", quality=96)] * 10
    assert 45 * 2**20 < sum(map(len, photos)) < 70 * 2**20
    parts = [{"type": "image_url", "image_url": {"url": data_url(each)}} for each in photos]
    before = "from chairlift.server import service; service.MAX_PIXEL_BYTES = 200_000"
    with serving(stored("qwen3_vl"), "--max-image-tokens", 64, before=before) as server:
        reply = server.sdk.chat.completions.create(model="m", messages=asking(*parts), max_tokens=2)
        assert reply.usage.prompt_tokens > 10 * 50
        refused = server.post(CHAT, 400, messages=asking({"type": "image", "url": data_url(b"x")}))
        assert "is not JPEG" in refused["error"]["message"]

        body = {"messages": asking(*[CHAT_PART] * 16), "n": 64, "ignore_eos": True, "stream": True}
        with server.connect(CHAT, **body) as held, server.connect(CHAT, **body) as other:
            statuses = {each.recv(12)[-3:] for each in (held, other)}
            assert statuses == {b"200", b"429"}
        assert "Traceback" not in server.log
