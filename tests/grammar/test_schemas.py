"""A schema's grammar allows little more than the schema, and validation refuses the rest."""

import json
import random
import re

import jsonschema
import pytest
import schemas
from checkpoints import EOS
from helpers import case
from schemas import CAT, DOG, INTEGER, NULL, NUMBER, random_schema, record, text
from walkers import NAMED, Walker, tool, walkers

from chairlift import RequestError, SamplingParams
from chairlift.chat.tools.dialects import FALLBACK
from chairlift.chat.tools.grammar import PROSE
from chairlift.chat.tools.parser import CallParser
from chairlift.grammar.constraints import answer_rule
from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.decimals import between
from chairlift.grammar.json_schema.escapes import escaped
from chairlift.grammar.json_schema.matching import found
from chairlift.grammar.json_schema.pattern import translate
from chairlift.grammar.json_schema.validation import violation


@pytest.fixture(scope="module")
def walker(tiny, tmp_path_factory):
    return walkers(tiny, tmp_path_factory)


def valid_among(schema, answers, validator=jsonschema.Draft202012Validator):
    """Those that pass our validation, which must be those that pass plain jsonschema."""
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "json-pointer", "uuid"])
    check, valid = validator(schema, format_checker=formats), []
    for answer in answers:
        broken = violation(schema, answer)
        if "nullable" not in str(schema):
            assert check.is_valid(json.loads(answer)) == (not broken), (answer, schema, broken)
        valid += [] if broken else [answer]
    return valid


def assert_corpus(walker, count):
    def answers(schema, exact=True, **options):
        written = list(walker.values(schema, count))
        valid = valid_among(schema, written, **options)
        assert written and (valid == written or not exact), (schema, written)
        return valid

    for kind in schemas.PARSED + schemas.OTHERS:
        model = schemas.model_of(kind)
        valid = answers(model.model_json_schema(), exact=kind not in schemas.INEXACT)
        for answer in valid if kind in schemas.PARSED else ():
            model.model_validate_json(answer)
    for inner in schemas.ZOD + schemas.GO + schemas.OPENAPI:
        answers(record(["x"], x=inner))
    for inner in schemas.OLD_DRAFTS:
        answers(record(["x"], x=inner), validator=jsonschema.Draft4Validator)


@pytest.mark.parametrize(
    "form",
    [case(form, quick=form in ("answer", "qwen35", "gemma4")) for form in ("answer", *NAMED)],
)
def test_what_generators_write_is_accepted_and_kept_to(walker, form):
    assert_corpus(walker(form), 3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["answer", "qwen35", "gemma4", "lfm2"])
def test_the_same_at_length(walker, form):
    assert_corpus(walker(form), 20)


def of(kind):
    return schemas.model_of(kind).model_json_schema()


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (of(schemas.Ride), [{"kind": "bus"}, {"kind": "tram", "line": "7"}]),
        (of(set[str]), [[], ["Sam", "Sara", "Steve"], ["Anna", "Alice"], ["東京", "大阪"]]),
        (of(set[int]), [[2024, 2023, -4, 10**30]]),
        (of(set[schemas.Colour]), [["grün", "red"], ["grün"]]),
        (of(set[tuple[int, int]]), [[[1, 2], [1, 3]]]),
        (of(dict[schemas.Colour, int]), [{"grün": 1}]),
        (of(schemas.decimal.Decimal), ["19.99", 19.99]),
        (of(schemas.dt.datetime), ["2024-02-29T23:59:59.5+01:00"]),
        (of(schemas.pydantic.HttpUrl), ["https://www.example.com:8080/a/b?c=d%20#e"]),
        (of(schemas.pathlib.Path), ["C:\\a b\n"]),
        (of(schemas.bounded(float, gt=0, lt=1)), [0.000001, 0.999]),
        (of(schemas.bounded(int, ge=0)), [0, 1_700_000_000_000_000_000]),
        (of(schemas.bounded(str, pattern='^.*"$')), ['a\\"']),
        (record(x=schemas.ZOD[0]), ["a.b@example.co.uk"]),
        (record(x={"oneOf": [CAT, DOG]}), [{"name": "a", "lives": 9}, {"name": "b"}]),
        (record(x={"oneOf": [INTEGER, NUMBER, NULL]}), [2.5, None]),
        (record(x=CAT | {"additionalProperties": NULL}), [{"lives": 1, "other": None}]),
        (record(x=schemas.OPENAPI[0]), ["a", None]),
        (record(x={"type": "object", "properties": None, "required": None}), [{"a": [1]}]),
        (record(x={"$ref": "#a%20b"}) | {"$defs": {"t": NULL | {"$anchor": "a b"}}}, [None]),
        (record(x=text(pattern=r"^(?<year>\p{Lu}[\w-.]\u00e9{)$")), ["É-é{"]),
    ],
)
def test_what_generators_write_allows_the_ordinary_values(walker, schema, values):
    start = walker().start(answer=answer_rule(SamplingParams(json_schema=schema)))
    for value in values:
        written = json.dumps({"x": value}, ensure_ascii=False).replace("1e-06", "0.000001")
        assert walker().allows(start, written), value


@pytest.mark.parametrize("form", ["answer", "qwen35", "gemma4", "lfm2"])
@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_random_schemas_are_kept_to_or_refused(walker, form, rounds):
    rng, accepted, written, valid = random.Random(f"{form} {rounds}"), 0, 0, 0
    for _ in range(rounds):
        schema = random_schema(rng, rng.randrange(3))
        if form != "answer":
            schema = rng.choice([record(["x"], x=schema), schema | {"type": "object"}])
        try:
            answers = list(walker(form).values(schema, 6))
            accepted, written = accepted + 1, written + len(answers)
            valid += len(valid_among(schema, answers))
        except RequestError as error:
            assert re.search(r"supported: (at \$|too few)", str(error)), schema
    assert accepted > 0.6 * rounds and valid > 0.93 * written


def test_damaged_schemas_are_taken_or_refused_in_words(walker):
    rng, taken = random.Random(0), set()
    junk = [None, True, -1, 1e300, 1e-300, 10**30, "", "#", "(", "\\", [], [[]], [1], {}, {"a": 1}]

    def damaged(part):
        if rng.random() < 0.1:
            return rng.choice(junk)
        if isinstance(part, dict):
            return {key: damaged(inner) for key, inner in part.items()}
        return list(map(damaged, part)) if isinstance(part, list) else part

    for _ in range(400):
        try:
            taken.add(
                bool(walker("hermes").start([tool(record(x=damaged(random_schema(rng, 2))))]))
            )
        except RequestError as error:
            assert "the tool 'f'" in str(error)
            taken.add(False)
    assert taken == {True, False}


def test_a_pattern_is_read_as_python_reads_it():
    rng, exact = random.Random(0), 0
    atoms = ["a", "b", ".", r"\d", r"\W", r"[^\sb]", "^", "$", r"\b", "(?<!a)", "(?<=b)"]
    atoms += [r"\w", r"\B", "(?<=ab)", "((?!ab).)*$", "(?P<x>.)b?(?P=x)", "a{2,3}"]

    def pattern(depth):
        if not depth:
            return rng.choice(atoms)
        a, b = pattern(depth - 1), pattern(rng.randrange(depth))
        forms = [a + b, a + b, f"({a}|{b})", f"(?={a}){b}", f"(?!{a}){b}", f"({a})*{b}", f"({a})?"]
        return rng.choice(forms)

    for _ in range(200):
        source, negated = pattern(rng.randrange(4)), rng.random() < 0.3
        if source.count("?P<") > 1:
            continue
        terminal, _, is_exact = translate(source, negated)
        exact += is_exact
        for _ in range(20):  # without the characters on which JavaScript and Python disagree
            sample = "".join(rng.choices('aab1 "é\xa0', k=rng.randint(1, 4)))
            wanted = bool(re.search(source, sample)) != negated
            allowed = lexer.matches(terminal, sample)
            assert allowed == wanted or (allowed and not is_exact), (source, negated, sample)
            assert (found(source, sample) != negated) == wanted, (source, sample)
            assert (
                lexer.matches(
                    escaped(f"/(?s:.)*/ & {terminal}"), json.dumps(sample, ensure_ascii=False)[1:-1]
                )
                == allowed
            )
    assert exact > 80


@pytest.mark.parametrize("count", [0, 1, 1365, 1366, 4096, 9000])
def test_a_long_text_matches_as_a_whole(count):
    terminal = translate("^(☃☃)*$").terminal
    assert lexer.matches(terminal, "☃" * count) == (count % 2 == 0)
    assert not lexer.matches(terminal, "☃" * count + "a")


EXPONENTS = ["e0", "e-0", "E1", "e+02", "e-1", "e-02", "e19", "e-35", "e100", "e-300"]


def test_a_range_holds_exactly_the_numbers_in_it():
    rng = random.Random(0)

    def number():
        return (
            rng.choice(["", "-"])
            + rng.choice(["0", "1", "9", "10", "19", "100"])
            + rng.choice(["", ".0", ".01", ".1", ".10", ".9", ".99", ".909"])
        )

    def scientific():
        mantissa = rng.choice(["1", "1.0", "1.9", "9", "9.09", "0.1", "0.99", "1.01"])
        return rng.choice(["", "-"]) + mantissa + rng.choice(EXPONENTS)

    for _ in range(150):
        low, high = sorted(float(rng.choice([number, scientific])()) for _ in range(2))
        terminal = between(low, high)
        for sample in (rng.choice([number, scientific])() for _ in range(40)):
            if float(sample) or sample == "0":  # a minus before zero is of no use
                expected = low <= float(sample) <= high
                reach = -low if sample[0] == "-" else high
                if 1e-20 < reach < 10 and abs(float(re.split("[eE]", sample)[0])) > reach:
                    expected = False  # a score from 0 to 1 may not begin with 8
                assert lexer.matches(terminal, sample) == expected, (low, high, sample)


def doubling(levels):
    either = [{"anyOf": [{"required": [f"{n}{side}"]} for side in "ab"]} for n in range(levels)]
    return {"type": "object", "allOf": either}


NAMES = [f"p{n}" for n in range(2000)]
AMBIGUOUS = r"(\w{1,50}\s?){1,200}"


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/$defs/Gone"}, "Gone.* leads to nothing"),
        ({"$ref": "https://example.com/a.json"}, "a.json.* leads to nothing"),
        ({"type": "str"}, "type cannot be 'str'"),
        (text(minLength="3"), "minLength cannot be '3'"),
        (text(minLength=3, maxLength=2), "no value"),
        (text(pattern="(a"), "not a regular expression"),
        (text(pattern=r"(a)\2"), "not a regular expression"),
        (text(pattern=r"((a{999}){999})\1"), "pattern .* too complex"),
        (text(pattern="a" * 4097), "limit is 4,096"),
        (record(["y"], y={"$ref": "#/properties/x"}), "no value"),
        (record(**{f"p{n}": NULL for n in range(2001)}), "2,001 properties.*limit is 2,000"),
        (doubling(40), "too large"),
    ],
)
@pytest.mark.parametrize("form", ["hermes", case("qwen35", quick=False)])
def test_a_refusal_names_the_tool_and_the_path_and_spares_a_loose_tool(
    walker, form, schema, reason
):
    good, schema = tool(record(), "good", strict=True), record(["x"], x=schema)
    with pytest.raises(RequestError, match=rf"tool 'bad' .* at \$\.x(\.y)?, .*{reason}") as caught:
        walker(form).start([good, tool(schema, "bad", strict=True)], PROSE)
    assert caught.value.param == "tools"
    start = walker(form).start([good, tool(schema, "bad")], PROSE)
    call = "<function=bad>\n</function>" if form == "qwen35" else '{"name": "bad", "arguments": {}}'
    assert walker(form).allows(start, NAMED[form].written([call]))


@pytest.mark.parametrize(
    "counted", [{"minProperties": 1000}, {"required": NAMES[:1000], "minProperties": 999}]
)
def test_counts_that_leave_no_choice_cost_nothing(walker, counted):
    whole = dict.fromkeys(NAMES[:1000])
    schema = record(**dict.fromkeys(whole, NULL)) | {"additionalProperties": False} | counted
    start = walker().start(answer=answer_rule(SamplingParams(json_schema=schema)))
    assert walker().allows(start, json.dumps(whole))
    del whole["p500"]
    assert not walker().allows(start, json.dumps(whole))


def test_counts_that_leave_too_many_choices_are_refused_and_spare_a_loose_tool(walker):
    schema = record(NAMES[1000:], **dict.fromkeys(NAMES, NULL)) | {"maxProperties": 1999}
    with pytest.raises(RequestError, match="100,000 steps"):
        answer_rule(SamplingParams(json_schema=schema))
    start = walker("hermes").start([tool(schema)], PROSE)
    assert walker("hermes").allows(start, FALLBACK.written(['{"name": "f", "arguments": {}}']))


@pytest.fixture(scope="module")
def real(smol_folder):
    return Walker((smol_folder / "tokenizer.json").read_text(), eos=2)


def test_large_constraints_hold_to_the_end(real):
    rng, skus = random.Random(0), [f"SKU-{n}" for n in range(10_000)]
    start = real.start(answer=answer_rule(SamplingParams(choice=skus)))
    assert {real.walk(start, rng) for _ in range(5)} <= set(skus)
    wide = record(**{f"p{n}": {"type": "boolean"} for n in range(2000)})
    assert len(valid_among(wide, real.values(wide, 5))) == 5


def test_a_regex_that_would_fail_on_the_way_is_refused_at_once():
    with pytest.raises(RequestError, match=r"regex .* too complex"):
        answer_rule(SamplingParams(regex=AMBIGUOUS))


@pytest.mark.parametrize("listed", [True, False], ids=["in the vocabulary", "beyond it"])
def test_added_tokens_and_unnormalised_text_can_be_chosen(tiny, listed):
    whole = json.loads((tiny / "tokenizer.json").read_text())
    (eos,) = whole["added_tokens"]
    bold = eos | {"id": EOS + 1, "content": "<b>", "special": False}
    added = [eos, bold, bold | {"id": EOS + 2, "content": "<think>"}]
    whole["model"]["vocab"] |= {token["content"]: token["id"] for token in added if listed}
    whole |= {"added_tokens": added, "normalizer": {"type": "NFC"}}
    walker = Walker(json.dumps(whole))
    for choice in ("<b>x</b>", "<think>", "10 k\u2126", "\u09b9\u09df"):
        start = walker.start(answer=answer_rule(SamplingParams(choice=[choice])))
        assert walker.walk(start, random.Random(0)) == choice
    spelled = SamplingParams(regex=f"[<]{re.escape(eos['content'][1:])}")
    assert (
        walker.walk(walker.start(answer=answer_rule(spelled)), random.Random(0)) == eos["content"]
    )


@pytest.mark.parametrize("form", NAMED)
def test_a_damaged_call_is_text_or_valid_json(walker, form):
    rng, outcomes = random.Random(0), set()
    tools = [tool(of(dict[str, list[int | str | schemas.Bus]]))]
    start, dialect = walker(form).start(tools), NAMED[form]
    for written in filter(None, (walker(form).walk(start, rng) for _ in range(20))):
        written = walker(form).answer(written)
        for _ in range(10):
            cut, junk = (
                rng.randrange(len(written)),
                rng.choice(["", *"{[\"'\\<,", "1e999", "9" * 5000]),
            )
            damaged = written[:cut] + junk + written[cut + rng.randrange(3) :]
            shown, calls = CallParser(dialect, tools).push(damaged, last=True)
            assert calls or shown == damaged
            assert all(
                type(json.loads(c.arguments, parse_constant=pytest.fail)) is dict for c in calls
            )
            outcomes.add(bool(calls))
    assert outcomes == {True, False}
