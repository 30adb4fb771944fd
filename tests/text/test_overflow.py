"""A long text is cut or refused after a look at its start, and one that fits is left alone."""

import random

import pytest
import tokenizers
from checkpoints import sentencepiece
from encoders import MINILM
from helpers import ROOT
from tokenizers import AddedToken

from chairlift import LLM, RequestError
from chairlift.models.model import load_model
from chairlift.text.tokenizer import Tokenizer

PIECE = 2**15


@pytest.fixture(scope="module")
def kinds(smol_folder):
    return {
        "bytes": load_model(smol_folder).tokenizer,
        "wordpiece": load_model(MINILM).tokenizer,
        "sentencepiece": sentencepiece(True),
    }


def watched(tokenizer, monkeypatch):
    """The length of each text that is tokenised."""
    lengths, encode = [], tokenizer.encode

    def spy(text, **settings):
        lengths.append(len(text))
        return encode(text, **settings)

    monkeypatch.setattr(tokenizer, "encode", spy)
    return lengths


@pytest.mark.parametrize("unit", ["word ", "1,2,", "\n", "\N{FOX FACE}"])
def test_a_huge_text_is_known_by_its_start(kinds, monkeypatch, unit):
    lengths = watched(kinds["bytes"], monkeypatch)
    size = kinds["bytes"].overflow(unit * (4_000_000 // len(unit)), 131_072)
    assert size < sum(lengths) < 800_000 and max(lengths) == PIECE


def test_a_text_of_long_tokens_is_known_though_it_is_not_far_over(kinds):
    text = " x".rjust(64) * 4000
    assert kinds["bytes"].overflow(text, int(len(kinds["bytes"].encode(text)) * 0.8))


@pytest.mark.parametrize("kind", ["bytes", "wordpiece", "sentencepiece"])
def test_a_text_that_just_fits_does_not_overflow(kinds, kind):
    tokenizer, rng = kinds[kind], random.Random(0)
    units = ["qz" * 95 + " ", "<|im_end|>", tokenizer.quote("<|im_end|>[SEP]"), " " * 300, "é"]
    for parts in (units[:1], units):
        text = "".join(rng.choices(parts, k=2000))[: 2 * PIECE + 1]
        assert tokenizer.overflow(text, len(tokenizer.encode(text))) is None


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_spaces_that_a_token_swallows_do_not_count(tiny, side):
    made = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    made.add_special_tokens([AddedToken("<|end|>", **{side: True})])
    tokenizer, spaces = Tokenizer(made.to_str()), " " * 3 * PIECE
    text = spaces + "<|end|>" if side == "lstrip" else "<|end|>" + spaces
    assert len(tokenizer.encode(text)) == 1 and tokenizer.overflow(text, 1) is None
    assert tokenizer.overflow(f"<|end|>a{spaces}", 1000) == PIECE


@pytest.mark.parametrize("kind", ["bytes", "wordpiece", "sentencepiece"])
def test_a_clipped_text_has_the_tokens_that_are_kept(kinds, kind):
    tokenizer, text = kinds[kind], ((ROOT / "README.md").read_text() * 99)[: 3 * PIECE]
    whole, (start, end) = tokenizer.encode(text), (tokenizer.clipped(text, 5000, e) for e in (0, 1))
    assert len(start) == len(end) == PIECE
    assert tokenizer.encode(start)[:5000] == whole[:5000]
    assert tokenizer.encode(end)[-5000:] == whole[-5000:]


def test_an_embedder_looks_at_one_piece(encoder, monkeypatch):
    folder, oracle = encoder("bert-mean")
    with LLM(folder, weights="float32") as llm:
        lengths = watched(llm.loaded.model.tokenizer, monkeypatch)
        with pytest.raises(RequestError, match="more than 300 tokens"):
            llm.embed("1,2," * 250_000)
        (vector,) = llm.embed("1,2," * 250_000, truncate=True)
    assert vector == pytest.approx(oracle.encode("1,2," * 250), abs=1e-4)
    assert max(lengths) == PIECE
