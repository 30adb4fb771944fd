"""Every text that a schema's grammar allows is valid for the schema."""

import json
import random
import re
from functools import cache

import jsonschema
import pytest
import schemas
from checkpoints import EOS
from dialects import FAMILIES, checkpoint
from schemas import CAT, DOG, INTEGER, NULL, NUMBER, record, text

from chairlift import RequestError, SamplingParams
from chairlift.text.grammar import Compiler, answer_rule
from chairlift.text.schema import lexer
from chairlift.text.schema.decimals import between
from chairlift.text.schema.errors import Unenforceable
from chairlift.text.schema.pattern import translate
from chairlift.text.tokenizer import Tokenizer
from chairlift.text.tools.dialects import DIALECTS, FALLBACK, MARKUP, dialect_of
from chairlift.text.tools.grammar import PROSE, reply_grammar
from chairlift.text.tools.parser import CallParser

NAMED = {type(dialect).__name__.lower(): dialect for dialect in DIALECTS}


class Walker:
    """Writes random texts that a grammar allows."""

    def __init__(self, definition, dialect=None, eos=EOS):
        self.dialect, self.eos = dialect, eos
        self.tokenizer = Tokenizer(definition, MARKUP)
        self.compiler = Compiler(self.tokenizer, self.tokenizer.size, frozenset([eos]))
        ends = ["\n</parameter>", '<|"|>', *"\"']})", '",', ",", "\\", "0", "a", "@", "."]
        self._favourites = [[eos], *(self.tokenizer.encode(end) for end in ends)]

    def start(self, tools=(), answer=None):
        dialect, added = self.dialect or FALLBACK, self.tokenizer.added
        lark = reply_grammar(dialect, added, answer, tools, several=False)
        return self.compiler.compile(lark).start

    def allows(self, start, text):
        tokens = [*self.tokenizer.encode(text), self.eos]
        return start.deep_copy().validate_tokens(tokens) == len(tokens)

    def walk(self, start, rng, steps=600):
        """None if the text does not end in time."""
        matcher, tokens, plan = start.deep_copy(), [], []
        while len(tokens) < steps:
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), (self.tokenizer.decode(tokens), matcher.get_error())
            if not (plan and mask >> plan[0] & 1):
                liked = [each for each in self._favourites if mask >> each[0] & 1]
                above = mask >> (first := rng.randrange(mask.bit_length()))
                other = [first + (above & -above).bit_length() - 1]
                plan = [*(rng.choice(liked) if liked and rng.random() < 0.6 else other)]
            if (token := plan.pop(0)) == self.eos:
                return self.tokenizer.decode(tokens)
            matcher.consume_token(token)
            tokens.append(token)

    def answer(self, written):
        """As it reaches the parser. The guide writes the start of a header."""
        markers = self.dialect.markers
        return markers.begin(markers.header + written)[1] if markers.header else written

    def values(self, schema, count):
        """As answers, or as a tool's arguments where there is a dialect."""
        rng, tools = random.Random(0), [tool(schema)]
        if self.dialect:
            start = self.start(tools)
        else:
            start = self.start(answer=answer_rule(SamplingParams(json_schema=schema)))
        for written in filter(None, (self.walk(start, rng) for _ in range(count))):
            if self.dialect:
                shown, calls = CallParser(self.dialect, tools).push(self.answer(written), last=True)
                assert not shown and len(calls) == 1, written
                written = calls[0].arguments
            yield written


def tool(schema, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


@pytest.fixture(scope="module")
def walker(tiny, tmp_path_factory):
    @cache
    def make(form="answer"):
        dialect, folder = NAMED.get(form), tiny
        for name in (name for name in FAMILIES if dialect_of(FAMILIES[name].template) is dialect):
            folder = checkpoint(tiny, tmp_path_factory.mktemp(name), name)
        return Walker((folder / "tokenizer.json").read_text(), dialect)

    return make


def assert_valid(schema, answers, validator=jsonschema.Draft202012Validator):
    check = validator(schema, format_checker=jsonschema.FormatChecker())
    check.format_checker.checkers.pop("regex")  # no grammar can say what compiles
    check.format_checker.checkers.pop("time")  # the oldest draft's, which has no zone
    for answer in answers:
        assert check.is_valid(json.loads(answer)), (answer, schema)


def assert_corpus(walker, count):
    def answers(schema):
        found = list(walker.values(schema, count))
        assert found, schema
        return found

    for kind in schemas.PARSED + schemas.OTHERS:
        model = schemas.model_of(kind)
        assert_valid(schema := model.model_json_schema(), found := answers(schema))
        for answer in found if kind in schemas.PARSED else ():
            model.model_validate_json(answer)
    for inner in schemas.ZOD + schemas.GO + schemas.OPENAPI:
        assert_valid(schema := record(["x"], x=inner), answers(schema))
    for inner in schemas.OLD_DRAFTS:
        assert_valid(schema := record(["x"], x=inner), answers(schema), jsonschema.Draft4Validator)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, marks=[pytest.mark.slow] * (form not in ("answer", "qwen35", "gemma4")))
        for form in ("answer", *NAMED)
    ],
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
        (of(set[str]), [[], ["Java", "python", "日本"]]),
        (of(set[int]), [[-4, 1, 2, 45, 1999]]),
        (of(set[schemas.Colour]), [["red", "grün"], ["grün"]]),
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
        (record(x={"type": "object", "properties": None, "required": None}), [{"a": [1]}]),
        (record(x={"$ref": "#a%20b"}) | {"$defs": {"t": NULL | {"$anchor": "a b"}}}, [None]),
        (record(x=text(pattern=r"^(?<year>\p{Lu}[\w-.]\u00e9{)$")), ["É-é{"]),
    ],
)
def test_narrowing_leaves_the_ordinary_values(walker, schema, values):
    start = walker().start(answer=answer_rule(SamplingParams(json_schema=schema)))
    for value in values:
        written = json.dumps({"x": value}, ensure_ascii=False).replace("1e-06", "0.000001")
        assert walker().allows(start, written), value


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(make, most=2):
        return [make() for _ in range(rng.randint(1, most))]

    def count():
        return rng.randrange(4)

    def value():
        return rng.choice([0, 1, 2.5, -3, True, None, "", "a", "1", "null", "ab", [1], {"a": 0}])

    def name():
        return rng.choice(["a", "b", "ab"])

    def pattern():
        return rng.choice(["^a", "b$", r"^\d*$", r"\W", "^(?!a)", "a|^$"])

    kinds = ["string", "integer", "number", "boolean", "null", "array", "object"]
    sizes = [side + what for side in ("min", "max") for what in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = {
        "enum": lambda: some(value, 4),
        "const": value,
        "pattern": pattern,
        "required": lambda: list({*some(name)}),
        "multipleOf": lambda: rng.choice([0.5, 2, 3]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {name(): [name()]},
        **dict.fromkeys(sizes, count),
        **dict.fromkeys(bounds, lambda: rng.choice([-2.5, -1, 0, 0.125, 1, 10, 99.99])),
    }
    single = ["not", "if", "then", "else", "items", "contains", "propertyNames"]
    single += ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"]
    nested = {
        **dict.fromkeys(single, inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: some(inner, 3)),
        "properties": lambda: {name(): inner(), name(): rng.choice([inner(), {"$ref": "#"}])},
        "patternProperties": lambda: {pattern(): inner()},
    }
    chosen = rng.sample([*makers.items()], rng.randrange(3))
    chosen += rng.sample([*nested.items()], rng.randint(1, 3) * (depth > 0))
    typed = {"type": rng.sample(kinds, rng.randint(1, 2))} if rng.random() < 0.6 else {}
    return typed | {key: make() for key, make in chosen}


@pytest.mark.parametrize("form", ["answer", "qwen35", "gemma4", "lfm2"])
@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_random_schemas_are_kept_to_or_refused(walker, form, rounds):
    rng, accepted = random.Random(f"{form} {rounds}"), 0
    for _ in range(rounds):
        schema = random_schema(rng, rng.randrange(3))
        if form != "answer":
            schema = rng.choice([record(["x"], x=schema), schema | {"type": "object"}])
        try:
            assert_valid(schema, walker(form).values(schema, 6))
            accepted += 1
        except RequestError as error:
            assert re.search(r"supported: (at \$|too few)", str(error)), schema
    assert accepted > 0.6 * rounds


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


def test_a_pattern_allows_no_more_than_python_does():
    rng, agreed = random.Random(0), 0
    atoms = ["a", "b", ".", r"\d", r"\W", r"[^\sb]", "^", "$", r"\b", "(?<!a)", "(?<=b)"]

    def pattern(depth):
        if not depth:
            return rng.choice(atoms)
        a, b = pattern(depth - 1), pattern(rng.randrange(depth))
        forms = [a + b, a + b, f"({a}|{b})", f"(?={a}){b}", f"(?!{a}){b}", f"({a})*{b}", f"({a})?"]
        return rng.choice(forms)

    for _ in range(300):
        source, negated = pattern(rng.randrange(4)), rng.random() < 0.3
        try:
            terminal = translate(source, negated).terminal
        except Unenforceable:
            continue
        for _ in range(20):
            sample = "".join(rng.choices("aab1 \né٣", k=rng.randrange(4)))
            allowed = lexer.matches(terminal, sample)
            assert not allowed or bool(re.search(source, sample)) != negated, (source, sample)
            agreed += allowed
    assert agreed > 1000


@pytest.mark.parametrize("count", [0, 1, 1365, 1366, 4096, 9000])
def test_a_long_text_matches_as_a_whole(count):
    terminal = translate("^(☃☃)*$").terminal
    assert lexer.matches(terminal, "☃" * count) == (count % 2 == 0)
    assert not lexer.matches(terminal, "☃" * count + "a")


def test_a_range_holds_exactly_the_numbers_in_it():
    rng = random.Random(0)

    def number():
        return (
            rng.choice(["", "-"])
            + rng.choice(["0", "1", "9", "10", "19", "100"])
            + rng.choice(["", ".0", ".01", ".1", ".10", ".9", ".99", ".909"])
        )

    for _ in range(60):
        low, high = sorted(float(number()) for _ in range(2))
        for sample in (number() for _ in range(40)):
            if float(sample) or sample == "0":  # a minus before zero is of no use
                expected = low <= float(sample) <= high
                assert lexer.matches(between(low, high), sample) == expected, (low, high, sample)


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
        (text(pattern=r"^(a+)\1$"), r"pattern .* has \\1"),
        (text(pattern=f"^{AMBIGUOUS}$"), "pattern .* too complex"),
        (text(pattern="a" * 4097), "limit is 4,096"),
        (record(["y"], y={"$ref": "#/properties/x"}), "no value"),
        (record(**{f"p{n}": NULL for n in range(2001)}), "2,001 properties.*limit is 2,000"),
        (doubling(40), "too large"),
    ],
)
@pytest.mark.parametrize("form", ["hermes", "qwen35"])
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


def test_a_part_that_cannot_be_enforced_is_left_out_with_a_warning(walker, caplog):
    schema = record(x=text(pattern=r"(.)\1"))
    assert set(walker().values(schema, 20)) == {"{}"}
    assert "$.x: the pattern" in caplog.text


@pytest.fixture(scope="module")
def real(smol_folder):
    return Walker((smol_folder / "tokenizer.json").read_text(), eos=2)


def test_large_constraints_hold_to_the_end(real):
    rng, skus = random.Random(0), [f"SKU-{n}" for n in range(10_000)]
    start = real.start(answer=answer_rule(SamplingParams(choice=skus)))
    assert {real.walk(start, rng) for _ in range(5)} <= set(skus)
    wide = record(**{f"p{n}": {"type": "boolean"} for n in range(2000)})
    assert_valid(wide, found := list(real.values(wide, 5)))
    assert len(found) == 5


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
    escaped = SamplingParams(regex=f"[<]{re.escape(eos['content'][1:])}")
    assert (
        walker.walk(walker.start(answer=answer_rule(escaped)), random.Random(0)) == eos["content"]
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
