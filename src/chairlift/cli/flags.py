"""The parser, the flags of declared options, and the flags that several commands share."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_origin

from chairlift import validation
from chairlift.config import DEFAULT_MODEL, ENGINE_OPTIONS, MODEL_FORMS, default_model
from chairlift.errors import OptionError, brief
from chairlift.options import Option, options_of
from chairlift.request import SamplingParams

T = TypeVar("T")
Flags = argparse.Namespace

MODEL_HELP = f"{MODEL_FORMS} (default: CHAIRLIFT_MODEL, or {DEFAULT_MODEL})"

_SAMPLING = {name: option for name, option in options_of(SamplingParams).items() if option.help}
_METAVARS = {int: "N", float: "N", Path: "FILE"}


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


class MergeMappings(argparse.Action):
    """Gathers the mappings that a repeated flag gives."""

    def __call__(self, parser: Any, flags: Flags, value: Any, name: str | None = None) -> None:
        gathered = getattr(flags, self.dest) or {}
        for more in value if isinstance(value, list) else [value]:
            for twice in gathered.keys() & more.keys():
                parser.error(f"{name} has the name {twice} twice")
            gathered = gathered | more
        setattr(flags, self.dest, gathered)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(parser: Parser, title: str, options: Iterable[Option]) -> None:
    """A flag that is not given is None, so that a variable or the default can take its place."""
    group = parser.add_argument_group(title)
    for option in options:
        text = f"{option.help} (default: {option.default})" if option.default else option.help
        group.add_argument(*map(flag, option.names), default=None, help=text, **_form(option))


def _form(option: Option) -> dict[str, Any]:
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction if option.negatable else "store_true"}
    metavar = option.metavar or "|".join(option.choices) or _METAVARS.get(option.type)
    if option.several:
        return {"metavar": metavar, "action": "append", "nargs": "+"}
    form: dict[str, Any] = {"metavar": metavar, "type": checked(option.parse)}
    if option.is_list:
        form["action"] = "append"
    elif get_origin(option.type) is dict:
        form["action"] = MergeMappings
    return form


def given(flags: Flags, options: Mapping[str, Option]) -> dict[str, Any]:
    """The values of those options that are on the command line."""
    values = {}
    for name, option in options.items():
        if (value := getattr(flags, name, None)) is not None:
            values[name] = [item for items in value for item in items] if option.is_list else value
    return values


def checked(parse: Callable[..., T]) -> Callable[[str], T]:
    """An option's or a rule's `parse`, as a type for argparse, which names the flag itself."""

    def convert(text: str) -> T:
        try:
            return parse(value=text, name="it")
        except OptionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def number(kind: type, least: float, most: float = 2**31) -> Callable[[str], Any]:
    return checked(validation.number(kind, least, most).parse)


def listed(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item) for item in text.replace(",", " ").split()]


def add_model(parser: Parser) -> None:
    parser.add_argument("--model", default=default_model(), help=MODEL_HELP)


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_engine(parser: Parser, only: Collection[str] = tuple(ENGINE_OPTIONS)) -> None:
    options = [option for option in ENGINE_OPTIONS.values() if option.name in only]
    add_options(parser, "engine options, also read from CHAIRLIFT_<NAME>", options)


def engine_given(flags: Flags) -> dict[str, Any]:
    return given(flags, ENGINE_OPTIONS)


def engine_value(flags: Flags, name: str) -> Any:
    """From the flag or else the variable. None if neither is given."""
    return getattr(flags, name) or ENGINE_OPTIONS[name].from_environment()


def only_adapter(flags: Flags) -> str | None:
    """For a command whose prompts cannot name one."""
    names = [*(engine_value(flags, "lora") or [None])]
    if len(names) > 1:
        raise OptionError("these prompts all take the same adapter, so give only one with --lora")
    return names[0]


def add_image(parser: Parser, goes_with: str) -> None:
    text = f"a picture or a PDF, shown before {goes_with}; repeatable"
    parser.add_argument(
        "--image", action="append", default=[], type=_file, metavar="FILE", help=text
    )


def _file(name: str) -> Path:
    if not (path := Path(name).expanduser()).exists():
        raise argparse.ArgumentTypeError(f"there is no file {brief(name)}")
    return path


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
    add_options(parser, "sampling; the defaults are the model's", _SAMPLING.values())


def sampling_given(flags: Flags) -> dict[str, Any]:
    return given(flags, _SAMPLING)


def greedy_unless_chosen(params: SamplingParams, model_chose: bool) -> SamplingParams:
    """As transformers does. At a temperature of 1, a small model gets many more facts wrong."""
    asked = params.temperature, params.top_p, params.top_k, params.min_p, params.seed
    if model_chose or any(value is not None for value in asked):
        return params
    return replace(params, temperature=0.0)
