"""Flags that several commands share, and the values that they stand for."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from chairlift.config import (
    ALIASES,
    DEFAULT_MODEL,
    MODEL_FORMS,
    SPECS,
    EngineOptions,
    Spec,
    default_model,
    from_environment,
)
from chairlift.errors import OptionError

T = TypeVar("T")
Flags = argparse.Namespace

MODEL_HELP = f"{MODEL_FORMS} (default: CHAIRLIFT_MODEL, or {DEFAULT_MODEL})"

_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_SAMPLING = {
    "max_tokens": (int, "most tokens in an answer"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "keep the likeliest tokens up to this mass"),
    "top_k": (int, "keep this many tokens"),
    "min_p": (float, "drop tokens this much less likely than the best"),
    "seed": (int, "makes sampling repeatable"),
    "presence_penalty": (float, "lowers tokens that the answer already has"),
    "frequency_penalty": (float, "the same, for each time that it has them"),
    "repetition_penalty": (float, "divides the logits of tokens seen so far"),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._keys: list[str] = []
        # No flag starts with a digit or a sign, so a word such as -1,0,1 is a value.
        self._negative_number_matcher = re.compile(r"-[^-a-zA-Z]")

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: Flags | None = None
    ) -> tuple[Flags, list[str]]:
        """Refuses what it does not know, so that the error is the command's and not the top's."""
        args = list(map(self._respelled, sys.argv[1:] if args is None else args))
        self._keys = _keys_among(args)
        flags, unknown = super().parse_known_args(args, namespace or Flags())
        if "after_key_flags" in flags:
            flags.after_key_flags = self._keys
        for name in (word.partition("=")[0] for word in unknown if word.startswith("-")):
            near = difflib.get_close_matches(name, self._option_string_actions, n=1)
            self.error(f"there is no flag {name}" + "".join(f": did you mean {n}?" for n in near))
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return flags, unknown

    def _respelled(self, word: str) -> str:
        """vLLM takes --max_model_len too."""
        name, equals, value = word.partition("=")
        dashed = name.replace("_", "-")
        return dashed + equals + value if dashed in self._option_string_actions else word

    def error(self, message: str) -> NoReturn:
        for key in self._keys:
            message = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", "(a key)", message)
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _keys_among(args: Sequence[str]) -> list[str]:
    """What may be an API key, and so is kept out of every message. The longest come first."""
    keys, after_flag = [], False
    for word in args:
        name, _, value = word.partition("=")
        if word.startswith("--"):
            after_flag = name.endswith("key")
            keys += [value] if after_flag else []
        elif after_flag:  # argparse quotes parts of a word that it takes for a flag
            keys += [word, name, word[2:]] if word.startswith("-") else [word]
    return sorted(filter(None, keys), key=len, reverse=True)


class Named(argparse.Action):
    """Gathers the mappings that a repeated flag gives."""

    def __call__(self, parser: Any, flags: Flags, given: Any, name: str | None = None) -> None:
        gathered = getattr(flags, self.dest) or {}
        for more in given if isinstance(given, list) else [given]:
            for twice in gathered.keys() & more.keys():
                parser.error(f"{name} has the name {twice} twice")
            gathered = gathered | more
        setattr(flags, self.dest, gathered)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(spec: Spec) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return spec.parse("it", text)
        except OptionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def number(kind: type, least: float, most: float = 2**31) -> Callable[[str], Any]:
    return checked(Spec("", kind, least=least, most=most))


def listed(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item) for item in text.replace(",", " ").split()]


def add_model(parser: Parser) -> None:
    parser.add_argument("--model", default=default_model(), help=MODEL_HELP)


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_engine(parser: Parser, only: Collection[str] = tuple(SPECS)) -> None:
    group = parser.add_argument_group("engine options, also read from CHAIRLIFT_<NAME>")
    for option in (option for option in fields(EngineOptions) if option.name in only):
        spec, names = SPECS[option.name], [flag(option.name)]
        names += [flag(ALIASES[option.name])] if option.name in ALIASES else []
        text = spec.help if option.default is None else f"{spec.help} (default: {option.default})"
        if spec.kind is bool:
            group.add_argument(*names, action=argparse.BooleanOptionalAction, help=text)
        elif spec.kind is dict:
            group.add_argument(
                *names, type=checked(spec), action=Named, metavar="NAME=FOLDER", help=text
            )
        else:
            placeholders: dict[type, str] = {Path: "FILE", str: spec.names.upper()}
            shape = "|".join(spec.choices) or placeholders.get(spec.kind, "N")
            shape = "FOLDER" if option.name.endswith("_dir") else shape
            group.add_argument(*names, type=reader_of(option.name), metavar=shape, help=text)


def reader_of(option: str) -> Callable[[str], Any]:
    return _context if option == "max_model_len" else checked(SPECS[option])


def _context(text: str) -> int | None:
    """As in vLLM, 32k is 32,000, 32K is 32,768, and auto or -1 is what fits."""
    if text in ("auto", "-1"):
        return None
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text):
        text = str(int(float(found[1]) * _MULTIPLES[found[2]]))
    return checked(SPECS["max_model_len"])(text)


def engine_given(flags: Flags) -> dict[str, Any]:
    return {name: value for name in SPECS if (value := getattr(flags, name, None)) is not None}


def only_adapter(flags: Flags) -> str | None:
    """For a command whose prompts cannot name one."""
    names = [*(flags.lora or from_environment("lora") or [None])]
    if len(names) > 1:
        raise OptionError("these prompts all take the same adapter, so give only one with --lora")
    return names[0]


def add_thinking(parser: Parser, default: str = "the model's") -> None:
    """`flags.thinking` is the template variable `enable_thinking`, or None."""
    text = f"whether a reasoning model thinks before it answers (default: {default})"
    parser.add_argument("--thinking", type=_on_or_off, metavar="on|off", help=text)


def thinking_given(flags: Flags) -> dict[str, Any]:
    """As variables for the chat template."""
    return {} if flags.thinking is None else {"enable_thinking": flags.thinking}


def _on_or_off(text: str) -> bool:
    if text not in ("on", "off"):
        raise argparse.ArgumentTypeError(f"it must be on or off, not {text!r}")
    return text == "on"


def add_ray(parser: Parser) -> None:
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster; local starts one here")


def add_sampling(parser: Parser) -> None:
    group = parser.add_argument_group("sampling; the defaults are the model's")
    for name, (kind, text) in _SAMPLING.items():
        group.add_argument(flag(name), type=kind, metavar="N", help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="ends an answer; repeatable")
    group.add_argument("--ignore-eos", action="store_true", default=None, help="never end early")


def sampling_given(flags: Flags) -> dict[str, Any]:
    names = [*_SAMPLING, "stop", "ignore_eos"]
    return {name: value for name in names if (value := getattr(flags, name)) is not None}
