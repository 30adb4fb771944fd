"""The C++ on other processors and under the sanitizers."""

import platform
import shutil
import subprocess

import chairlift._native as native
import numpy as np
import pytest
import torch
from helpers import ROOT, command, packed, raw_logits

X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")
SANITIZE = "-DCMAKE_CXX_FLAGS=-O1 -fno-sanitize-recover=all -fsanitize="
ONLY = "-DCHAIRLIFT_ISAS=portable"
# Other kernels would be built and not run, or share their source with these.
HERE = [isa for i, isa in enumerate(native.supported_isas()) if i == 0 or isa == "avx2"]
ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    "-DCMAKE_BUILD_TYPE=Release",
]
QEMU_ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("settings", "runner", "isas"),
    [
        pytest.param(
            [SANITIZE + "address,undefined", ";".join([ONLY, *HERE]).replace("avx-", "avx_")],
            [],
            HERE,
            id="address",
        ),
        pytest.param([SANITIZE + "thread", ONLY], ["setarch", "-R"], [], id="thread"),
        pytest.param(ARM, QEMU_ARM, ["neon"], id="neon", marks=X86),
        pytest.param(
            [
                "-DCHAIRLIFT_EMULATE=ON",
                "-DCMAKE_CXX_FLAGS=-O1",
                ONLY + ";avx512;avx512_bf16;avx_vnni",
            ],
            [],
            ["avx512", "avx512_bf16", "avx-vnni"],
            id="avx512",
            marks=X86,
        ),
    ],
)
def test_kernels(tmp_path, settings, runner, isas):
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *settings], check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--parallel", "2"], check=True)
    subprocess.run([*runner, tmp_path / "check_kernels", *isas], check=True)


@X86
@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_the_same_build_runs_on_older_processors(tiny, cpu, isa, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # NumPy has to see the emulated one
    flags = command(
        "generate", "Hi", "--model", tiny, "--weights", "int8", "--seed", 0, "--max-tokens", 9
    )
    emulated = [shutil.which("qemu-x86_64"), "-cpu", cpu, *flags]
    done = subprocess.run(emulated, capture_output=True, text=True, check=True)
    assert f", {isa}, " in done.stderr and done.stdout == subprocess.check_output(flags, text=True)
    refused = subprocess.run([*emulated, "--isa", "avx512"], capture_output=True, text=True)
    assert refused.returncode == 1 and "cannot run avx512" in refused.stderr


@pytest.mark.parametrize("threads", [1, 2])
def test_a_process_that_flushes_denormals_gets_the_same_weights(threads):
    """Below 6e-5 a float16 is subnormal, as some weights of every checkpoint are."""
    table = np.random.default_rng(0).uniform(-6e-5, 6e-5, (512, 512)).astype("<f2")
    rows, size = table.view(np.uint8), (native.Format.float32, *table.shape)
    assert torch.set_flush_denormal(True)
    try:
        device = native.Device("portable", threads)
        matrix = native.Matrix(device, native.Arena(native.Matrix.bytes(*size)), *size)
        matrix.fill(native.Source.F16, rows, 0)
        program = native.Program(device, 512, [])
        program.embed(matrix, 0, 1, embedded := program.buffer(512))
        program.lookup(native.Source.F16, rows, False, 1, stored := program.buffer(512))
        program.keep_output_rows([embedded, stored])
        program.vectors(native.Input(embedded))
        program.vectors(native.Input(stored))
        program.open(0, native.Sampling(0, 1, 0, 0, 0, 0, 1, [], 0, -1, 0), 0, [], -1, 0)
        both = raw_logits(program, 512).reshape(2, 512, 512)
        assert np.float32(1e-38) * np.float32(0.1) == 0  # the caller's choice still holds
    finally:
        torch.set_flush_denormal(False)
    assert (both == table).all()


def test_a_program_that_does_not_fit_together_is_refused():
    device, arena = native.Device("portable", 1), native.Arena(2**15)
    matrix = native.Matrix(device, arena, native.Format.int8, 32, 16)
    program = native.Program(
        device, 32, [native.Pool(1, 2**20), native.Pool(1, 128, recurrent=True)]
    )
    narrow, wide, huge = program.buffer(16), program.buffer(32), program.buffer(65 * 8)
    rows, none, silu = np.zeros((32, 64), np.uint8), native.Activation.none, native.Activation.silu
    Input, Output, stacked = native.Input, native.Output, native.Stacked(matrix)

    def linear(source, out):
        return lambda: program.linear(source, matrix, [], none, out)

    def attention(buffer=wide, heads=2, head_dim=8, rope=-1, out=narrow, group=0):
        q, kv = Input(buffer, width=8 * heads), Input(buffer, width=8)
        layer = native.KvLayer(native.Place(group, 0), native.KvFormat.int16, 1, head_dim, rope)
        return lambda: program.attention(q, (kv, kv), layer, 1.0, [], out)

    def adapted(rank):
        down = packed(device, "int8", np.zeros((256 * 64, 16)))
        ups = [native.Up(rows.ravel(), [0] * 4, False)] * 256
        adapters = native.Adapters([0], down, rank, ups)
        return lambda: program.linear(Input(narrow), matrix, [], none, Output(wide), adapters)

    def convolution(taps):
        return lambda: program.convolution(
            Input(wide), [0] * 32 * taps, [], none, native.Place(1, 0), wide
        )

    for message, call in [
        ("cannot run the sse", lambda: native.Device("sse", 1)),
        ("threads must be", lambda: native.Device("portable", 0)),
        ("too small", lambda: native.Matrix(device, arena, native.Format.float32, 999, 999)),
        ("4,194,304 outputs", lambda: native.Matrix(device, arena, native.Format.int8, -1, 16)),
        ("gains do not fit", lambda: matrix.balance(np.ones((1, 16), np.float32))),
        ("only integer", lambda: native.Matrix.bytes(native.Format.bf16, 64, 64, parts=1)),
        ("whole panels", lambda: native.Matrix.bytes(native.Format.int7, 64, 64, parts=3)),
        ("rows do not fit", lambda: native.Feedback(matrix, np.ones((4, 17), np.float32), 1)),
        ("rows do not fit", lambda: matrix.fill(native.Source.BF16, rows, 0)),
        ("within the matrix", lambda: matrix.fill(native.Source.F32, rows, 16)),
        ("within the matrix", lambda: matrix.fill(native.Source.F32, rows[:4], -16)),
        ("1,073,741,824 blocks", lambda: native.Pool(0, 64)),
        ("fit its input", lambda: program.embed(matrix, 0, 1.0, wide)),
        ("fit its input", linear(Input(wide), Output(wide))),
        ("fit its output", linear(Input(narrow), Output(narrow))),
        ("wrong length", linear(Input(narrow, native.NormWeights([1.0] * 3, 0)), Output(wide))),
        ("no such buffer", linear(Input(narrow), Output(7))),
        ("equal width", linear(Input(narrow), Output(wide, narrow))),
        (
            "equal width",
            lambda: program.elementwise(Input(wide), none, Input(narrow), Output(wide)),
        ),
        ("start a strip", adapted(2**30 + 64)),  # times 256, it wraps around to fit
        ("512 dimensions", attention(head_dim=513)),
        ("64 at most", attention(huge, heads=65)),
        ("no such columns", attention(heads=5)),
        ("do not fit the heads", attention(head_dim=7)),
        ("no such group", attention(group=1)),
        ("2 to 8 taps", convolution(9)),
        ("no room for this layer", convolution(2)),
        (
            "with norms",
            lambda: program.delta_rule(*[Input(wide)] * 5, [], [], False, native.Place(1, 0), wide),
        ),
        (
            "do not fit the buffer",
            lambda: program.lookup(native.Source.BF16, rows, True, 1.0, narrow),
        ),
        (
            "a row for each token",
            lambda: program.lookup(native.Source.F32, rows[1:], True, 1.0, narrow),
        ),
        ("no such rope", attention(rope=9)),
        ("more frequencies", attention(rope=program.rope([1.0] * 5, 1.0))),
        ("an output of its own", attention(narrow)),
        (
            "a row for each expert",
            lambda: program.route(Input(wide), native.Router([0] * 33, True), narrow),
        ),
        (
            "k of the experts",
            lambda: program.route(Input(wide), native.Router([0] * 64, True), narrow),
        ),
        (
            "fit the experts",
            lambda: program.experts(Input(narrow), wide, 2, stacked, silu, stacked, Output(wide)),
        ),
        ("follow keep_output_rows", lambda: program.logits(Input(narrow), matrix, 1.0, 0.0)),
        ("no such slot", lambda: program.step(native.Batch([1], [1], [0], [0], [0], [1], [], []))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(MemoryError):
        native.Arena(2**64 - 1)
