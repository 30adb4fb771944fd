"""The C++ on other processors and under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import chairlift._native as native
import numpy as np
import pytest
from helpers import command

ROOT = Path(__file__).parent.parent
X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")
SANITIZE = "-DCMAKE_CXX_FLAGS=-O1 -fno-sanitize-recover=all -fsanitize="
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
        pytest.param([SANITIZE + "address,undefined"], [], [], id="address"),
        pytest.param([SANITIZE + "thread"], ["setarch", "-R"], [], id="thread"),
        pytest.param(ARM, QEMU_ARM, ["neon"], id="neon", marks=X86),
        pytest.param(
            ["-DCHAIRLIFT_EMULATE_AVX512=ON", "-DCMAKE_BUILD_TYPE=Release"],
            [],
            ["avx512", "avx512_bf16"],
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
def test_the_same_build_runs_on_older_processors(tiny, cpu, isa):
    flags = command(
        "generate", "Hi", "--model", tiny, "--weights", "int8", "--seed", 0, "--max-tokens", 9
    )
    emulated = [shutil.which("qemu-x86_64"), "-cpu", cpu, *flags]
    done = subprocess.run(emulated, capture_output=True, text=True, check=True)
    assert f", {isa}, " in done.stderr and done.stdout == subprocess.check_output(flags, text=True)
    refused = subprocess.run([*emulated, "--isa", "avx512"], capture_output=True, text=True)
    assert refused.returncode == 1 and "cannot run avx512" in refused.stderr


def test_a_program_that_does_not_fit_together_is_refused():
    device, arena = native.Device("portable", 1), native.Arena(2**15)
    shape, store = native.Shape(1, 2, 1, 8, 1e-5, True), native.Epilogue.store
    matrix = native.Matrix(device, arena, native.Format.int8, 32, 16)
    program = native.Program(device, shape, 1)
    narrow, wide = program.buffer(16), program.buffer(32)
    rows = np.zeros((32, 64), np.uint8)
    for call in (
        lambda: native.Device("sse", 1),
        lambda: native.Device("portable", 0),
        lambda: native.Matrix(device, arena, native.Format.float32, 999, 999),
        lambda: native.Matrix(device, arena, native.Format.int8, -1, 16),
        lambda: matrix.fill(native.Source.BF16, rows, 0),
        lambda: matrix.fill(native.Source.F32, rows, 16),
        lambda: matrix.fill(native.Source.F32, rows[:4], -16),
        lambda: native.Program(device, native.Shape(1, 2, 1, 257, 1e-5, True), 1),
        lambda: native.Program(device, native.Shape(1, 65, 1, 8, 1e-5, True), 1),
        lambda: native.Program(device, shape, 0),
        lambda: program.rope([1.0] * 5, 1.0),
        lambda: program.embed(matrix, 1.0, wide),
        lambda: program.linear(native.Linear(matrix, [], [], store), wide, wide),
        lambda: program.linear(native.Linear(matrix, [], [], store), narrow, narrow),
        lambda: program.linear(native.Linear(matrix, [1.0], [], store), narrow, wide),
        lambda: program.linear(native.Linear(matrix, [], [], store), narrow, 7),
        lambda: program.attention(native.Attention(0, [], [], 0, 1.0), wide, narrow),
        lambda: program.attention(native.Attention(-1, [], [], 0, 1.0), narrow, narrow),
        lambda: program.head(native.Linear(matrix, [], [], store), narrow),
        lambda: program.step([]),
    ):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(MemoryError):
        native.Arena(2**64 - 1)
