"""An option's flag, variable, check and message follow from its one declaration."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from chairlift import OptionError, RequestError, SamplingParams
from chairlift.cli.flags import Parser, add_options, given
from chairlift.config import EngineOptions
from chairlift.options import option, options_of, with_environment
from chairlift.protocol.schemas import ChatBody


@dataclass
class Lift:
    seats: int = option(4, "on a chair", least=1, most=8, alias="places")
    kind: str = option("fixed", "of grip", choices=("fixed", "detachable"))
    heated: bool = option(True, "warm seats")
    log: Path | None = option(None, "where to write")
    towers: Sequence[str] = option((), "their names", several=True)
    undeclared: int = 0


OPTIONS = options_of(Lift)


def parsed(line):
    add_options(parser := Parser(prog="lift"), "options", OPTIONS.values())
    return Lift(**with_environment(OPTIONS, given(parser.parse_args(line.split()), OPTIONS)))


def test_each_type_gets_its_flag():
    assert parsed("") == Lift()
    line = "--places 6 --kind Detachable --no-heated --log ~/a --towers a b --towers c"
    assert parsed(line) == Lift(6, "detachable", False, Path.home() / "a", ["a", "b", "c"])


def test_a_flag_overrules_a_variable_and_an_empty_one_is_unset(monkeypatch):
    for name, text in {"PLACES": "2", "HEATED": "off", "TOWERS": "a", "KIND": ""}.items():
        monkeypatch.setenv(f"CHAIRLIFT_{name}", text)
    assert parsed("") == Lift(seats=2, heated=False, towers=["a"])
    assert parsed("--seats 3 --heated --towers b") == Lift(seats=3, towers=["b"])


def test_a_message_names_what_the_user_wrote(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        parsed("--seats 9")
    assert "--places: it must be a whole number from 1 to 8, not '9'" in capsys.readouterr().err
    monkeypatch.setenv("CHAIRLIFT_KIND", "rope")
    with pytest.raises(OptionError, match="CHAIRLIFT_KIND must be one of fixed, detachable"):
        parsed("")


@pytest.mark.parametrize(("text", "tokens"), [("2k", 2000), ("2K", 2048), ("auto", None)])
def test_a_keyword_and_a_variable_take_what_the_flag_does(monkeypatch, text, tokens):
    assert EngineOptions(max_model_len=text).max_model_len == tokens
    monkeypatch.setenv("CHAIRLIFT_MAX_MODEL_LEN", text)
    assert EngineOptions.resolve({}).max_model_len == tokens


@pytest.mark.parametrize(
    "bad", [{"slots": True}, {"slots": None}, {"slots": 2.0}, {"record": ""}, {"revision": 3}]
)
def test_a_keyword_of_another_type_is_refused(bad):
    with pytest.raises(OptionError, match=f"^{next(iter(bad))} must be"):
        EngineOptions(**bad)


def test_a_request_takes_no_text_for_a_number():
    with pytest.raises(RequestError, match="top_p must be a number from 0 to 1") as caught:
        SamplingParams(top_p="0.5")
    assert caught.value.param == "top_p"


def test_a_body_has_the_sampling_fields_with_their_types():
    described = ChatBody.model_json_schema()["properties"]
    assert described["temperature"]["description"] == "0 is greedy"
    assert described["bad_words"]["anyOf"][0] == {"type": "array", "items": {"type": "string"}}
    assert described["truncation_side"]["anyOf"][0]["enum"] == ["left", "right"]
