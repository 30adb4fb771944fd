"""The integer formats: exact sums on every instruction set and tile, and how well they round."""

from functools import partial, reduce

import chairlift._native as native
import numpy as np
import pytest
from helpers import packed, raw_logits

NARROW = ["int7", "int6", "int5", "int4"]
PAIRED = [("avx512", True)] if "avx512" in native.supported_isas() else []
TILES = [*PAIRED, *((isa, False) for isa in native.supported_isas())]  # portable comes last
NIBBLES = [-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 31]


def rotation(width):
    return reduce(np.kron, [np.eye(width // 64), *[[[1, 1], [1, -1]]] * 6])


def products(tile, precision, x, w, **fitting):
    """A function that multiplies so many rows of `x` by `w`."""
    device, (tokens, width) = native.Device(tile[0], 2, tile[1]), x.shape
    program = native.Program(device, tokens, [])
    program.embed(packed(device, "float32", x), 0, 1, rows := program.buffer(width))
    program.keep_output_rows([rows])
    program.logits(native.Input(rows), packed(device, precision, w, **fitting), 1, 0)
    program.open(0, native.Sampling(0, 1, 0, 0, 0, 0, 1, [], 0, -1, 0), 0, [], -1, 0)
    return partial(raw_logits, program)


def read_back(precision, w, **fitting):
    """The values that the weights have once they are rounded."""
    device, (tokens, width) = native.Device(TILES[0][0], 2), w.shape
    program = native.Program(device, tokens, [])
    program.embed(packed(device, precision, w, **fitting), 0, 1, rows := program.buffer(width))
    program.keep_output_rows([rows])
    program.vectors(native.Input(rows))
    program.open(0, native.Sampling(0, 1, 0, 0, 0, 0, 1, [], 0, -1, 0), 0, [], -1, 0)
    return raw_logits(program, tokens).astype(float)


@pytest.mark.parametrize("tile", TILES)
def test_int8_products_are_exact(tile):
    """The operands are whole numbers once rotated, and reach each group's limit, so that
    quantising loses nothing and the product has to be NumPy's."""
    rng, tokens, width = np.random.default_rng(0), 100, 320
    x, w = rng.integers(-36, 37, (2, tokens, width))
    x[:, 16::192] = 0  # neighbours share a range
    x[:, ::192], w[:, ::192] = rng.choice([-127, 127], (tokens, 2)), 127
    x, w = (each << rng.integers(0, 3, (tokens, 2)).repeat(192, 1)[:, :width] for each in (x, w))
    first_rows = products(tile, "int8", x @ rotation(width) / 64, w @ rotation(width))
    for count in [*range(1, 14), tokens]:
        assert (first_rows(count) == x[:count] @ w.T).all()


@pytest.mark.parametrize("width", [64, 320, 384, 448])  # every length of a last group
@pytest.mark.parametrize("precision", NARROW)
def test_narrow_products_are_those_of_the_rounded_weights(precision, width):
    """Activations that are whole numbers once rotated, and reach their limit, lose nothing."""
    rng, tokens = np.random.default_rng(0), 100
    limit = {"int7": 64, "int5": 112}.get(precision, 96)
    x = rng.integers(-limit // 3, limit // 3, (tokens, width))
    x[:, ::32] = rng.choice([-limit, limit], (tokens, width // 32))
    x, w = x @ rotation(width) / 64, rng.normal(size=(tokens, width))
    expected = x @ read_back(precision, w).T
    portable = products(TILES[-1], precision, x, w)(tokens)
    np.testing.assert_allclose(portable, expected, rtol=0, atol=1e-6 * np.abs(expected).max())
    for tile in TILES:
        first_rows = products(tile, precision, x, w)
        assert all((first_rows(n) == portable[:n]).all() for n in [*range(1, 14), tokens])


@pytest.mark.parametrize("precision", ["int8", *NARROW])
def test_the_largest_sums_fit_their_lanes(precision):
    """Rows that equal their weights, with every pattern of signs, are the worst case for AVX2's
    sixteen bits, and for the byte that a pair adds up in."""
    rng, tokens, width = np.random.default_rng(0), 100, 192
    rotated = rng.choice([-1.0, 1.0], (tokens, width)) * (rng.random((tokens, width)) < 0.9)
    rotated[:3] = [[1], [-1], [0]]
    rotated[3:50] *= rng.random((47, 1)) ** rng.integers(0, 3, (47, width))
    rotated[50:70] *= rng.random((20, width)) < 0.1
    values = rotated @ rotation(width)
    *others, portable = (products(tile, precision, values, values)(tokens) for tile in TILES)
    assert all((each == portable).all() for each in others)
    assert np.diag(portable) == pytest.approx((values**2).sum(1), rel=0.15)


@pytest.mark.parametrize(
    ("precision", "most"),
    [("int8", 5.5e-5), ("int7", 2e-4), ("int6", 7.5e-4), ("int5", 3e-3), ("int4", 9e-3)],
)
def test_normal_weights_lose_what_their_bits_must(precision, most):
    """The best four-bit quantiser with one scale for all loses 0.0095 of the energy."""
    w = np.random.default_rng(0).normal(size=(128, 960))
    assert most / 2 < np.mean((read_back(precision, w) - w) ** 2) < most


def test_int4_has_its_sixteen_levels():
    w = np.random.default_rng(0).normal(size=(16, 192))
    for row in read_back("int4", w) @ rotation(192):
        unit = np.abs(row).min()  # the level of 1
        assert set(np.rint(row / unit)) <= set(NIBBLES) and np.allclose(
            row / unit % 1 % 0.999, 0, atol=1e-2
        )


def correlated(rng, rows, width):
    """Most of their energy lies in a few directions."""
    strong = rng.normal(size=(rows, 24)) @ np.random.default_rng(9).normal(size=(24, width))
    return (strong + rng.normal(size=(rows, width))).astype(np.float32)


def test_feedback_is_that_of_ldlq():
    """NumPy factorises the same matrix, and rounds in the same order to the same grid."""
    rng, width = np.random.default_rng(0), 192
    x, w, turn = correlated(rng, 500, width), rng.normal(size=(16, width)), rotation(width)
    got = read_back("int5", w, inputs=x, damping=0.1) @ turn / 64
    scale = np.array([np.diff(np.unique(row.round(5))).min() for row in got])
    scale = np.abs(got).max(1) / np.rint(np.abs(got).max(1) / scale)
    h = (x @ turn).T @ (x @ turn)
    h += 0.1 * np.trace(h) / width * np.eye(width)
    upper = np.linalg.cholesky(h[::-1, ::-1])[::-1, ::-1]
    upper, rotated, errors = upper / np.diag(upper), w @ turn / 64, np.zeros_like(w)
    for k in range(width):
        target = rotated[:, k] + errors @ upper[:, k]
        errors[:, k] = rotated[:, k] - np.clip(np.rint(target / scale), -16, 15) * scale
    same = np.isclose(rotated - errors, got, rtol=0, atol=1e-4).all(1)
    assert same.sum() >= 14  # a near tie sends the rest of a row another way


@pytest.mark.parametrize("precision", NARROW[1:])
def test_feedback_helps_on_other_rows_and_is_the_same_everywhere(precision):
    rng, width = np.random.default_rng(0), 1700  # more than one run of inputs
    seen, fresh = correlated(rng, 200, width), correlated(rng, 48, width)
    w = rng.normal(size=(48, width))
    plain = products(TILES[0], precision, fresh, w)(48)
    *others, portable = (products(t, precision, fresh, w, inputs=seen)(48) for t in TILES)
    assert all((each == portable).all() for each in others)
    before, after = (np.mean((each - fresh @ w.T) ** 2) for each in (plain, portable))
    assert after < before / 2


@pytest.mark.parametrize("value", [0, 1e30, np.nan])
def test_inputs_that_say_nothing_give_no_feedback(value):
    w = np.random.default_rng(0).normal(size=(16, 64))
    fed = read_back("int4", w, inputs=np.full((8, 64), value, np.float32))
    assert (fed == read_back("int4", w)).all()


@pytest.mark.parametrize("value", [3e38, np.inf, np.nan])
@pytest.mark.parametrize("precision", NARROW)
def test_a_row_out_of_range_harms_no_other(precision, value):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(16, 64)), correlated(rng, 9, 64)
    usual = read_back(precision, w, inputs=x)
    w[0] = value
    assert (read_back(precision, w, inputs=x)[1:] == usual[1:]).all()
