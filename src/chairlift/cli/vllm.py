"""vLLM's flags for `serve`, so that its command lines start here."""

import argparse
import logging
from typing import Any

from chairlift.cli.flags import Flags, MergeMappings, Parser, checked, number
from chairlift.config import ENGINE_OPTIONS
from chairlift.files.json import parse_json

log = logging.getLogger("chairlift")

_DTYPES = {"auto": "auto", "bfloat16": "bf16"} | dict.fromkeys(
    ("half", "float16", "float", "float32"), "float32"
)
# By the reason why they have no effect. One that ends in = takes a value.
_IDLE = {
    "there is no GPU": (
        "--gpu-memory-utilization= --enforce-eager --cpu-offload-gb= --device= "
        "--compilation-config= --max-seq-len-to-capture= --disable-custom-all-reduce "
        "--attention-backend="
    ),
    "one engine uses all the cores, and --ray runs several": (
        "--tensor-parallel-size= -tp= --pipeline-parallel-size= -pp= --data-parallel-size= -dp= "
        "--enable-expert-parallel --distributed-executor-backend="
    ),
    "it is always so": (
        "--enable-auto-tool-choice --enable-chunked-prefill --enable-lora "
        "--enable-prompt-tokens-details --enable-request-id-headers --language-model-only"
    ),
    "the chat template tells the form": (
        "--tool-call-parser= --reasoning-parser= --enable-reasoning --chat-template-content-format="
    ),
    "no code of a model's is ever run": "--trust-remote-code",
    "the model's files tell their form": "--quantization= -q= --load-format= --tokenizer-mode=",
    "all adapters stay loaded and share steps": "--max-loras= --max-cpu-loras= --max-lora-rank=",
    "only text is read": "--limit-mm-per-prompt=",
    "each request has its own seed": "--seed=",
    "HF_HOME says where downloads go": "--download-dir=",
    "there is only one way here": (
        "--no-enable-chunked-prefill --no-async-scheduling --runner= --task= "
        "--block-size= --async-scheduling --scheduling-policy= --guided-decoding-backend= "
        "--uvicorn-log-level= --disable-log-stats"
    ),
}
_REASONS = {name.rstrip("="): why for why, names in _IDLE.items() for name in names.split()}


class _Idle(argparse.Action):
    def __call__(self, parser: Any, flags: Flags, given: Any, name: str | None = None) -> None:
        flags.idle = [*flags.idle, name]


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group(
        "vLLM's names", "Its flags that mean nothing here are accepted, and named in the log."
    )
    group.add_argument("--model", dest="named_model", metavar="MODEL", help="as the argument")
    group.add_argument("--dtype", dest="weights", type=_weights, metavar="TYPE", help="--weights")
    group.add_argument(
        "--enable-prefix-caching",
        dest="prefix_cache",
        action=argparse.BooleanOptionalAction,
        help="--prefix-cache",
    )
    group.add_argument(
        "--max-num-batched-tokens",
        dest="prefill_budget",
        type=lambda text: min(number(int, 1)(text), ENGINE_OPTIONS["prefill_budget"].most),
        metavar="N",
        help="--prefill-budget",
    )
    group.add_argument(
        "--swap-space",
        dest="swap_space_mb",
        type=lambda text: int(number(float, 0, 2**19)(text) * 1024),
        metavar="GIB",
        help="--swap-space-mb, in GiB",
    )
    group.add_argument(
        "--lora-modules",
        dest="lora",
        nargs="+",
        type=_module,
        action=MergeMappings,
        metavar="NAME=FOLDER",
        help="--lora, or JSON with name and path",
    )
    group.add_argument(
        "--disable-log-requests",
        "--disable-uvicorn-access-log",
        dest="log_requests",
        action="store_const",
        const=False,
        help="--no-log-requests",
    )
    group.add_argument(
        "--enable-log-requests",
        dest="log_requests",
        action=argparse.BooleanOptionalAction,
        help="--log-requests",
    )
    group.add_argument("--generation-config", choices=["auto"], help=argparse.SUPPRESS)
    for name in " ".join(_IDLE.values()).split():
        group.add_argument(
            name.rstrip("="),
            dest="idle",
            default=[],
            nargs=None if name.endswith("=") else 0,
            action=_Idle,
            help=argparse.SUPPRESS,
        )


def report_idle(flags: Flags) -> None:
    for why in _IDLE:
        if names := [name for name in flags.idle if _REASONS[name] == why]:
            log.info("%s: no effect, since %s", ", ".join(names), why)


def _weights(dtype: str) -> str:
    if dtype not in _DTYPES:
        raise argparse.ArgumentTypeError(f"it must be one of {', '.join(_DTYPES)}")
    return _DTYPES[dtype]


def _module(text: str) -> Any:
    if text.lstrip().startswith("{"):
        try:
            text = "{name}={path}".format_map(parse_json(text))
        except (ValueError, KeyError):
            raise argparse.ArgumentTypeError("its JSON needs a name and a path") from None
    return checked(ENGINE_OPTIONS["lora"].parse)(text)
