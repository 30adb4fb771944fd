"""A schema never forbids a valid answer, and no invalid one passes for valid."""

import json
import random
import re
from itertools import permutations, product

import jsonschema
import pytest
from keywords import CHECKED, EXACT, A, array
from schemas import INTEGER, NULL, random_schema, record, text
from servers import HI, H
from walkers import tool, walkers

from chairlift import RequestError
from chairlift.chat.tools.definitions import parameters
from chairlift.grammar.json_schema.repeats import Repeats, sets_of, without_repeats
from chairlift.grammar.json_schema.validation import violation


@pytest.fixture(scope="module")
def walker(tiny, tmp_path_factory):
    return walkers(tiny, tmp_path_factory)


def spellings(value):
    """In every order of its keys."""
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value, ensure_ascii=False)]
    members = [
        [f"{spellings(key)[0]}: {each}" for each in spellings(inner)]
        for key, inner in value.items()
    ]
    return [f"{{{', '.join(each)}}}" for order in permutations(members) for each in product(*order)]


def allows(walker, start, value):
    return any(walker.allows(start, written) for written in spellings(value))


@pytest.mark.parametrize(
    ("rule", "schema", "valid", "invalid"), [(None, *e) for e in EXACT] + CHECKED
)
def test_each_kind_of_keyword(walker, rule, schema, valid, invalid):
    start = walker().answering({} if schema is True else schema)
    for value in valid:
        assert allows(walker(), start, value), value
        assert violation(schema, json.dumps(value)) is None
    for value in invalid:
        assert f" breaks {rule or ''}" in violation(schema, json.dumps(value))
        assert rule or not allows(walker(), start, value), value


def random_value(rng, depth):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        names = rng.sample(["a", "b", "ab", "1", '"'], rng.randrange(4))
        return {name: random_value(rng, depth - 1) for name in names}
    numbers = [0, 1, 2, 6, 10, -3, 2.5, -0.5, 0.125, 99.99, 100, 3 * 10**20]
    return rng.choice([*numbers, True, False, None, "", "a", "1", "ab", "b", "é\n!", '"b', "null"])


def inviting(schema):
    """With every key welcome, since an answer has no keys that its schema does not name."""
    if not isinstance(schema, dict):
        return schema
    more = {} if "unevaluatedProperties" in schema else {"additionalProperties": True}
    for key, inner in schema.items():
        if key in ("properties", "patternProperties"):
            more[key] = {name: inviting(each) for name, each in inner.items()}
        elif (key.endswith("Of") and key != "multipleOf") or key == "prefixItems":
            more[key] = list(map(inviting, inner))
        else:
            more[key] = inner if key in ("const", "dependentRequired") else inviting(inner)
    return more


@pytest.mark.parametrize("rounds", [80, pytest.param(800, marks=pytest.mark.slow)])
def test_random_schemas_allow_every_valid_value_and_pass_no_other(walker, rounds):
    rng, counts = random.Random(rounds), {"valid": 0, "invalid": 0, "slipped": 0}
    for _ in range(rounds):
        schema = inviting(random_schema(rng, rng.randrange(3)))
        try:
            start = walker().answering(schema)
        except RequestError as error:
            if "too large" in str(error) or "limit is" in str(error):
                continue
            start = None  # it says that no value is valid
        oracle = jsonschema.Draft202012Validator(schema)
        for value in (random_value(rng, 2) for _ in range(30)):
            valid = oracle.is_valid(value)
            assert (violation(schema, json.dumps(value)) is None) == valid, (schema, value)
            allowed = start is not None and allows(walker(), start, value)
            assert allowed or not valid, (schema, value)
            counts["valid" if valid else "slipped" if allowed else "invalid"] += 1
    assert counts["valid"] > 5 * rounds and counts["slipped"] < counts["invalid"] / 50


def test_multiples_are_exact_in_any_range(walker):
    rng = random.Random(0)
    for _ in range(25):
        step = rng.choice([1, 5, 7, 10, 15, 25, 30, 50, 100, 150, 200, 1000])  # hundredths
        low, high = sorted(rng.randint(-1200, 1200) for _ in range(2))
        high += step
        bounds = {"minimum": low / 100, "maximum": high / 100}
        start = walker().answering({"type": "number", "multipleOf": step / 100} | bounds)
        for number in {*range(low - low % step - step, high + 2 * step, step), low, high}:
            written = str(number / 100).removesuffix(".0")
            valid = low <= number <= high and number % step == 0
            assert walker().allows(start, written) == valid, (step, bounds, written)


def test_a_union_with_a_discriminator_always_has_its_tag(walker):
    branches = [record(kind={"const": n}, x=x) for n, x in enumerate([NULL, INTEGER])]
    start = walker().answering({"oneOf": branches, "discriminator": {"propertyName": "kind"}})
    assert allows(walker(), start, {"kind": 1, "x": 1}) and not allows(walker(), start, {"x": 1})


@pytest.mark.parametrize("form", ["hermes", "qwen35", "gemma4", "lfm2"])
def test_a_tool_with_null_for_its_properties_takes_no_arguments(walker, form):
    schema = {"type": "object", "properties": None}
    assert set(walker(form).values(schema, 10)) == {"{}"}
    assert violation(parameters(tool(schema)), '{"a": 1}')


@pytest.mark.parametrize(
    ("form", "call"),
    [
        ("gemma4", "call:f{東京 都:1}"),
        ("qwen35", "<function=f>\n<parameter=東京 都>\n1\n</parameter>\n</function>"),
        ("lfm2", "f(東京=1)"),
    ],
)
def test_a_call_may_have_any_key_that_can_be_read_back(walker, form, call):
    start = walker(form).start([tool({"additionalProperties": INTEGER})])
    assert walker(form).allows(start, walker(form).dialect.written([call]))


PAIRS = {"anyOf": [record(kind={"const": n}, x=text(pattern=p)) for n, p in enumerate("ab")]}


@pytest.mark.parametrize(
    ("schema", "answer", "reason"),
    [
        (record(x=array(A)), '{"x": [{"a": 1}, {}]}', "at $.x[1], {} breaks required ('a' is"),
        (PAIRS, '{"kind": 1, "x": "a"}', "at $.x, 'a' breaks pattern 'b'"),
        (text(nullable=True, maxLength=1), '"ab"', "at $, 'ab' breaks maxLength 1"),
        ({"minProperties": 2}, '{"a": 1, "a": 2}', "at $, {'a': 2} breaks minProperties 2"),
        ({}, '{"a": ', "it is not JSON"),
        ({"$ref": "http://127.0.0.1:9/a"}, "1", "it cannot be checked: the $ref"),
        ({"$ref": "#"}, "1", "it cannot be checked: it is nested too deeply"),
        (text(pattern=r"^(a|a)+\1$"), f'"{"a" * 60}b"', "it cannot be checked: the pattern"),
    ],
)
def test_a_violation_names_the_rule_and_the_path(schema, answer, reason):
    assert violation(schema, answer).startswith(reason)


def test_a_pattern_that_backtracks_is_still_decided():
    schema = text(pattern="^((a|a)+b|a+c)$")
    assert violation(schema, f'"{"a" * 60}c"') is None
    assert "breaks pattern" in violation(schema, f'"{"a" * 60}d"')


def test_a_schema_that_doubles_the_work_at_every_level_is_given_up(monkeypatch):
    monkeypatch.setattr("chairlift.grammar.json_schema.validation.MAX_SECONDS", 0.1)
    levels = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/0", "$defs": levels | {"40": NULL}}
    assert violation(schema, "null") == "it cannot be checked: the schema takes too long to check"


@pytest.mark.parametrize(
    ("items", "item"),
    [
        ({"oneOf": [{"const": n} for n in range(300)]}, 299),
        ({"anyOf": [record(kind={"const": n}, x=INTEGER) for n in range(100)]}, {"kind": 99}),
        ({"enum": list(range(10_000))}, 9999),
    ],
)
def test_a_long_answer_to_a_large_union_is_not_given_up(items, item):
    assert violation(array(items), json.dumps([item] * 500)) is None


SET = array(uniqueItems=True)


@pytest.mark.parametrize(
    ("schema", "written", "kept"),
    [
        (SET, '["Sam", "Sara", "Sam", "Sam", "S", "Sara"]', '["Sam", "Sara", "S"]'),
        (SET, r'["],\"", "\\", "],\"", "\u005c"]', r'["],\"", "\\"]'),
        (SET, "[1, true, 1.0, 10, [1, 1], [1, 1]]", "[1, true, 10, [1, 1]]"),
        (SET, '[{"a": 1, "b": []}, {"b": [], "a": 1}]', '[{"a": 1, "b": []}]'),
        (array(SET, uniqueItems=True), "[[1, 1], [], [1], [2, 2]]", "[[1], [], [2]]"),
        (record(a=SET, b=array()), '{"a": [1, 1], "b": [1, 1]}', '{"a": [1], "b": [1, 1]}'),
        ({"additionalProperties": SET}, '{"a": [1, 1], "b": [1]}', '{"a": [1], "b": [1]}'),
        ({"prefixItems": [array(), SET]}, "[[1, 1], [1, 1]]", "[[1, 1], [1]]"),
        (SET | {"nullable": True, "contains": NULL}, "[1, 1, null]", "[1, null]"),
        ({"anyOf": [SET, array()]}, "[1, 1]", "[1, 1]"),
        (SET | {"prefixItems": [True, True]}, "[1, 1]", "[1, 1]"),  # a place has a meaning
        (SET, '["a", "a", "b', '["a", "b'),
    ],
)
def test_a_repeat_is_left_out_of_a_set_however_the_text_is_cut(schema, written, kept):
    assert without_repeats(sets_of(schema), written) == kept
    for pieces in [list(written), *([written[:i], written[i:]] for i in range(len(written)))]:
        repeats, shown, spanned = Repeats(sets_of(schema)), "", ""
        for index, piece in enumerate(pieces, 1):
            shown += repeats.push(piece, last=index == len(pieces))
            spanned += "".join(written[span.start : span.stop] for span in repeats.spans)
        assert shown == spanned == kept


def test_only_the_unfinished_item_of_a_set_is_held_back():
    repeats = Repeats(sets_of(record(a=text(), b=SET)))
    pieces = ['{"a": "x', '", "b": [1', ", 2, ", "3]"]
    assert [repeats.push(p, False) for p in pieces] == ['{"a": "x', '", "b": [', "1, 2", ", 3]"]
    assert sets_of(record(a=array())) is None


NEVER = record(["x"], x=text(pattern="^ab(?<!ab)$"))  # its grammar writes "ab"
BROKEN = "at $.x, 'ab' breaks pattern"


def wanting(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (H, {"messages": HI} | wanting(NEVER)),
        (H, {"messages": HI, "tools": [tool(NEVER)], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 50} | wanting(NEVER)),
        (
            "/v1/responses",
            {
                "input": "a",
                "text": {"format": {"type": "json_schema", "name": "s", "schema": NEVER}},
            },
        ),
        (
            "/v1/messages",
            {
                "messages": HI,
                "max_tokens": 99,
                "tools": [{"name": "f", "input_schema": NEVER}],
                "tool_choice": {"type": "tool", "name": "f"},
            },
        ),
    ],
)
def test_every_api_reports_an_answer_that_breaks_its_schema(server, path, body, stream):
    reply = server.http.post(path, json=body | {"model": "m", "stream": stream, "temperature": 0})
    assert BROKEN in reply.text and reply.is_error != stream
    assert not re.search(r'_reason": ?"(stop|tool_\w+|end_turn)"|response\.completed', reply.text)


def test_a_stream_and_its_logprobs_leave_a_repeat_out(server):
    (more,) = server.post("/tokenize", prompt='",')["tokens"]
    body = {"messages": HI, "temperature": 0, "logprobs": True, "logit_bias": {more: 100}}
    body |= wanting(array(text(pattern="^a$"), uniqueItems=True, minItems=1, maxItems=9))
    whole = server.post(H, **body)
    (choice,), chunks = whole["choices"], [e["choices"][0] for e in server.events(H, **body)]
    streamed = "".join(chunk["delta"].get("content") or "" for chunk in chunks)
    scored = "".join(bytes(each["bytes"]).decode() for each in choice["logprobs"]["content"])
    assert choice["message"]["content"] == streamed == scored == '["a"]'
    assert whole["usage"]["completion_tokens"] > 18
