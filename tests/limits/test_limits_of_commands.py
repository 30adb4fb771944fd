"""Commands at each limit and just past it, with memory and time capped."""

import checkpoints
import pytest
from caps import cap
from helpers import SAMPLES, chairlift


def trace(folder, text):
    (path := folder / "trace.csv").write_text(text)
    return (
        "simulate",
        "--profile",
        SAMPLES / "profile-1.json",
        "--trace",
        path,
    )


def long_line(folder, model, size):
    return trace(folder, "arrival,input,output,note\n" + "0,1,1,".ljust(size, "x") + "\n")


def title_rows(folder, model, count):
    return trace(folder, "A title\n" * count + "arrival,input,output\n0,1,1\n")


def columns(folder, model, count):
    (path := folder / "in.csv").write_text(",".join(f"c{i}" for i in range(count)) + "\nhi\n")
    flags = ["--prompt", "{c0}", "--max-tokens", 1, "--kv-cache-tokens", 1024]
    return "batch", path, "-o", folder / "out.csv", "--model", model, *flags


def steps(folder, model, count):
    header, step = (SAMPLES / "record-1.jsonl").read_text().splitlines()[:2]
    (path := folder / "record").write_text(header + f"\n{step}" * count)
    return "timeline", path


def equal_cost(folder, model, tokens):
    lengths = [tokens - 999_000] + [1000] * 999
    return "simulate", "--slots", 1000, "--json", "--lengths", ",".join(map(str, lengths))


def option(name):
    def command(folder, model, value):
        return (
            "generate",
            "--model",
            model,
            "--max-tokens",
            2,
            "--kv-cache-tokens",
            64,
            name,
            value,
            "hi",
        )

    return command


def model(settings, family="llama"):
    def command(folder, _, size):
        checkpoints.save(checkpoints.random_model(family, settings(size)), folder)
        return option("--slots")(folder, folder, 1)

    return command


def sharing(count):
    return {
        "hidden_size": count,
        "num_attention_heads": count,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }


NARROW = {"hidden_size": 12, "intermediate_size": 8}
COMMANDS = [
    ("a line of an input file", long_line, 2**24, 2**24 + 1, "16,777,216"),
    ("title rows", title_rows, 19, 20, "columns for arrival"),
    ("columns in a batch table", columns, 16384, 16385, "16,384"),
    ("steps in one timeline", steps, 200_000, 200_001, "200,000"),
    ("tokens in `simulate", equal_cost, 10**6, 10**6 + 1, "1,000,000"),
    ("`slots`", option("--slots"), 4096, 4097, "4,096"),
    ("`threads`", option("--threads"), 1024, 1025, "1,024"),
    ("`prefill_budget`", option("--prefill-budget"), 65536, 65537, "65,536"),
    ("attention", model(lambda size: {"head_dim": size}), 512, 514, "512"),
    ("attention", model(sharing), 64, 65, "64"),
    ("a model's layers", model(lambda n: NARROW | {"num_hidden_layers": n}), 1024, 1025, "1024"),
    (
        "a model's layers",
        model(lambda n: NARROW | {"num_local_experts": n}, "granitemoe"),
        1024,
        1025,
        "1024",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", COMMANDS, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_command(tiny, tmp_path_factory, case):
    _, command, limit, past, named = case
    chairlift(*command(tmp_path_factory.mktemp("at"), tiny, limit), preexec_fn=cap)
    arguments = command(tmp_path_factory.mktemp("past"), tiny, past)
    assert named in chairlift(*arguments, status=(1, 2), preexec_fn=cap).stderr
