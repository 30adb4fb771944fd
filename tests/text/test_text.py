import json

import pytest
import transformers
from checkpoints import SMOL, edited, sentencepiece
from helpers import APPLE, greedy
from hypothesis import given
from hypothesis import strategies as st

from chairlift import LLM, RequestError
from chairlift.chat.template import ChatTemplate
from chairlift.models.model import load_model
from chairlift.text.stream import Detokenizer, Scanner

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model():
    return load_model(SMOL)


def streamed(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_a_character_is_never_split(model):
    assert streamed(model.tokenizer, [10813, 116, 228]) == ["", "", "🦊", ""]
    assert streamed(model.tokenizer, [180, 122, 126]) == ["", "", "鬱", ""]
    assert streamed(model.tokenizer, [180, 122]) == ["", "", "\ufffd"]


@given(st.lists(st.integers(17, 400) | st.integers(17, 49151), max_size=12))
def test_any_tokens_stream_as_they_decode(model, tokens):
    assert "".join(streamed(model.tokenizer, tokens)) == model.tokenizer.decode(tokens)


@pytest.mark.parametrize("tokenizer", [sentencepiece(True), sentencepiece(False)])
@given(text=st.text("ab é🦊\n", max_size=12))
def test_sentencepiece_streams_as_it_decodes(tokenizer, text):
    tokens, prompt = tokenizer.encode(text), tokenizer.encode("b")
    assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens)
    assert "b" + "".join(streamed(tokenizer, tokens, prompt)) == tokenizer.decode(prompt + tokens)


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1),
)
def test_stops_do_not_depend_on_how_text_is_cut(pieces, stops):
    whole, scanner, passed = "".join(pieces), Scanner(stops), ""
    for piece in pieces:
        passed += "" if scanner.found else scanner.push(piece)
    heads = (whole[:end] for end in range(len(whole) + 1))
    cut = (min(h.removesuffix(s) for s in stops) for h in heads if h.endswith(tuple(stops)))
    assert passed + scanner.flush() == next(cut, whole)


def test_a_stop_string_across_tokens(smol):
    params = greedy(8, logit_bias={APPLE: 100}, stop=["ple app"])
    (result,) = smol.generate("Hello", params)
    deltas = list(smol.stream("Hello", params))
    assert (result.text, result.finish_reason) == (" ap", "stop")
    assert ("".join(d.text for d in deltas), deltas[-1].finish_reason) == (" ap", "stop")


@pytest.mark.parametrize("length", [7, 8, 9])
def test_a_stream_of_emoji_equals_the_whole(smol, length):
    (result,) = smol.generate("🦊 🦊 🦊 🦊", greedy(length))
    assert "".join(d.text for d in smol.stream("🦊 🦊 🦊 🦊", greedy(length))) == result.text
    assert "🦊" in result.text and "\ufffd" not in result.text[:-1]


@pytest.mark.usefixtures("fitted_smol")
def test_every_end_of_sequence_id_stops(smol_folder, tmp_path):
    with LLM(edited(smol_folder, tmp_path, "generation_config.json", eos_token_id=[2, 30])) as llm:
        (result,) = llm.generate("Hello", greedy(9, logit_bias={30: 100}))
        assert (result.text, result.finish_reason, result.token_ids) == ("", "stop", [30])
        assert llm.stats.steps == 1
        (result,) = llm.generate("Hello", greedy(3, logit_bias={30: 100}, ignore_eos=True))
        assert (result.text, result.finish_reason) == ("...", "length")


def test_saved_truncation_is_turned_off(tiny, tmp_path):
    rule = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    model = load_model(edited(tiny, tmp_path, "tokenizer.json", truncation=rule))
    assert len(model.tokenizer.encode("x" * 50)) == 50


TRICKY = """\
{{ bos_token }}{% set state = namespace(n=0) %}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% set state.n = state.n + 1 %}
    {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{{ state.n }} {{ tools is none }} {{ mood }} {{ strftime_now('%Y') | length }}{{ eos_token }}
"""


@pytest.mark.parametrize("source", [None, TRICKY])
def test_templates_render_as_in_transformers(source):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Zürich <b>"}]
    expected = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True, mood="glad"
    )
    assert load_model(SMOL, source).template.render(messages, {"mood": "glad"}) == expected


def test_where_templates_are_found(tiny, tmp_path):
    named = [
        {"name": "tool_use", "template": "{{ tools and 'T' }}"},
        {"name": "default", "template": "D"},
    ]
    template = load_model(
        edited(tiny, tmp_path, "tokenizer_config.json", chat_template=named)
    ).template
    assert (template.render(HI, {}), template.render(HI, {"tools": [{}]})) == ("D", "T")
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfJ\r\nK")
    assert load_model(tmp_path).template.render(HI, {}) == "J\nK"


@pytest.mark.parametrize("source", ["{{ raise_exception('no') }}", "{{ ''.__class__.__mro__[1] }}"])
def test_a_template_that_raises_or_escapes_is_the_requests_error(source):
    with pytest.raises(RequestError, match="chat template"):
        ChatTemplate({"default": source}, {}).render(HI, {})


def test_tool_arguments_in_history_are_encoded_once():
    source = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    template = ChatTemplate({"default": source}, {})

    def render(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return template.render([{"role": "assistant", "tool_calls": [call]}], {})

    assert render(json.dumps({"city": "Zürich <b>"})) == '{"city": "Zürich <b>"}'
    assert render('{"city": "Oslo", "note": "cut o') == '{"city": "Oslo", "note": "cut o"}'
    assert [render(nothing) for nothing in (None, "null", "", "{", '{"ci')] == ["{}"] * 5
    assert (render("[1]"), render("oops")) == ('{"input": [1]}', '{"input": "oops"}')
