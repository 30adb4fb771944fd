import json

import pytest
from pydantic import BaseModel

from chairlift import OptionError
from chairlift.batch.fields import PREFIX, Fields, schema_of

ROWS = "text,City\na,x\nb,y\n"


class Place(BaseModel):
    city: str
    within: "Place | None"


class Person(BaseModel):
    home: Place | None
    tags: list[str]
    job: Place | str


def test_nested_objects_are_spread_and_recursion_ends():
    answer = {"home": {"city": "Oslo", "within": {"city": "N"}}, "tags": ["a"], "job": "none"}
    cells = Fields(Person.model_json_schema()).cells(json.dumps(answer))
    assert {name.removeprefix(PREFIX): value for name, value in cells.items()} == {
        "home.city": "Oslo",
        "home.within": {"city": "N"},
        "tags": ["a"],
        "job": "none",
        "job.city": None,
        "job.within": None,
    }


def test_a_schema_that_multiplies_its_fields_is_refused():
    def level(n):
        return {"properties": {f"p{i}": {"$ref": f"#/$defs/{n + 1}"} for i in range(100)}}

    with pytest.raises(OptionError, match="1,024 fields"):
        Fields(level(0) | {"$defs": {str(n): level(n) for n in range(1, 9)}})


def test_a_schema_may_have_1024_columns_and_no_more():
    names = [f"p{i}" for i in range(1025)]
    assert len(Fields(schema_of(",".join(names[1:]))).columns) == 1024
    with pytest.raises(OptionError, match="1,024 fields"):
        Fields(schema_of(",".join(names)))


def test_fields_named_in_a_list():
    assert schema_of("full name, age: Integer?, mood:ok|sad,")["properties"] == {
        "full name": {"type": "string"},
        "age": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "mood": {"enum": ["ok", "sad"]},
    }
    for text, named in [("a:colour", "where TYPE is"), ("a,a", "twice"), (" ", "empty")]:
        with pytest.raises(OptionError, match=named):
            schema_of(text)


def test_a_list_follows_any_type():
    texts = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    assert schema_of("a:text[], b[], c: int [], d:x|y[]?")["properties"] == {
        "a": texts,
        "b": texts,
        "c": {"type": "array", "items": {"type": "integer"}},
        "d": {"anyOf": [texts | {"items": {"enum": ["x", "y"]}}, {"type": "null"}]},
    }
    with pytest.raises(OptionError, match="makes a list"):
        schema_of("a:text[][]")


def test_the_model_is_shown_how_to_say_nothing_unless_the_job_began_before(batch, bodies, tmp_path):
    flags = ["--prompt", "{text}", "--max-tokens", 1, "--fields"]
    batch(ROWS, *flags, "who:text?, tags:a|b[]", output="new.csv", status=3)
    assert bodies[-1]["messages"][0]["content"].splitlines() == [
        "Extract these fields from the message, as JSON: who, tags:a|b[]",
        'If the message has a who, copy it. If not, write "who": null',
        'Copy only what the message says. If it has none of this, answer {"tags": []}',
    ]
    batch(ROWS, *flags, "who:text?", "--limit", 1, status=3)
    former = "Extract these fields from the message, as JSON: who:text?"
    recorded = json.loads((manifest := tmp_path / "out.jsonl.job").read_text())
    recorded |= {"version": 2, "system prompt": former, "--thinking": None, "encoding": None}
    manifest.write_text(json.dumps(recorded, indent=1))
    batch(ROWS, *flags, "who:text?", status=3)
    assert bodies[-1]["messages"][0]["content"] == former


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_each_field_gets_a_column(batch, output):
    fields = "city:Oslo|Lima, error:bool, answer:=a|=b"
    rows = batch(ROWS, "--prompt", "{text}", "--fields", fields, output=output)
    assert rows
    for row in rows:
        names = ["model_city", "model_error", "model_answer"]
        assert [*row] == ["text", "City", "answer", *names, "finish_reason", "error", "line"]
        city, error, answer = json.loads(row["answer"]).values()
        plain = (
            [city, json.dumps(error), f"'{answer}"] if "csv" in output else [city, error, answer]
        )
        assert [row[name] for name in names] == plain


def test_a_cut_off_answer_fails_until_it_is_retried_with_room(batch):
    flags = ["--prompt", "{text}", "--fields", "mood:up|down"]
    rows = batch(ROWS, *flags, "--max-tokens", 3, status=3)
    assert all(row["answer"] and row["mood"] is None and "cut off" in row["error"] for row in rows)
    batch(ROWS, *flags, "--max-tokens", 99, status=1)
    batch(ROWS, *flags, "--max-tokens", 99, "--seed", 1, "--retry-failed", status=1)
    rows = batch(ROWS, *flags, "--max-tokens", 99, "--retry-failed")
    assert [row["mood"] in ("up", "down") for row in rows] == [True, True]
    assert batch(ROWS, *flags, "--max-tokens", 99) == rows
    rows = batch(ROWS, *flags, "--stop", "oo", "--overwrite", status=3)
    assert "it is not JSON" in rows[0]["error"]


@pytest.mark.parametrize(
    "asked", [{"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}]
)
def test_a_cut_off_answer_to_a_request_fails_too(batch, asked):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | asked
    line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
    for _ in range(2):
        (row,) = batch(line, name="in.jsonl", status=3)
        assert row["error"]["code"] == "incomplete_answer" and row["response"]["body"]["choices"]


def test_every_form_of_answer_fails_when_it_is_cut_off(batch):
    chat, ping = {"messages": [{"role": "user", "content": "Hi"}]}, {"name": "ping"}
    bodies = [
        chat | {"guided_regex": "a{9}"},
        chat | {"guided_choice": ["a long choice"]},
        chat | {"guided_grammar": 'start: "a long text"'},
        chat | {"tools": [{"type": "function", "function": ping}], "tool_choice": "required"},
        chat | {"guided_regex": "abc", "stop": "b"},
        {"prompt": "Hi", "guided_json": {"const": "ab"}, "stop": "b"},
        {"prompt": "Hi", "guided_json": {"const": 1}, "echo": True},
        chat | {"guided_choice": ["a"]},
        chat,
    ]
    lines = [
        {"custom_id": str(i), "url": f"/v1/{'chat/' * ('messages' in body)}completions"}
        | {"body": body | {"max_tokens": 4}}
        for i, body in enumerate(bodies)
    ]
    rows = batch("\n".join(map(json.dumps, lines)), name="in.jsonl", status=3)
    codes = [row["error"] and row["error"]["code"] for row in rows]
    assert codes == ["incomplete_answer"] * 5 + [None] * 4
    assert [row["response"]["status_code"] == 200 for row in rows[5:]] == [False, True, True, True]
