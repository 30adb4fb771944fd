"""Jobs that embed and rerank."""

import json

import numpy as np
import pytest
from jobs import FORMATS

EXACT = ["--weights", "float32"]
TEXTS = ["a cab", "ab " * 900, "if a big badge"]
TABLE = "text\n" + "\n".join(TEXTS)


@pytest.fixture
def embed(batch, encoder):
    folder = encoder("bert-mean")[0]
    return lambda *flags, **more: batch(
        TABLE, "--embed", "--prompt", "{text}", "--model", folder, *EXACT, *flags, **more
    )


@pytest.mark.parametrize("output", FORMATS)
def test_each_row_gets_its_vector_and_a_long_one_fails_alone(embed, encoder, output):
    expected = encoder("bert-mean")[1].encode(TEXTS, batch_size=1)
    rows = embed(output=output, status=3)
    assert "line 3" in rows[1]["error"] and "too long" in rows[1]["error"]
    assert not rows[1]["answer"] and not rows[0]["error"]
    cut = embed("--truncate", "--retry-failed", output=output)
    assert [cut[0], cut[2]] == [rows[0], rows[2]]
    listed = output.endswith(("jsonl", "parquet"))
    got = [row["answer"] if listed else json.loads(row["answer"]) for row in cut]
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_what_does_not_go_with_vectors_is_refused(embed, batch, encoder, tiny):
    for flags, cause in [
        (["--model", tiny], "cannot embed"),
        (["--temperature", 0], "leave out --temperature"),
        (["--labels", "a,b"], "leave out --labels"),
    ]:
        embed(*flags, status=1)
        assert cause in batch.printed
    batch(TABLE, "--prompt", "{text}", "--model", encoder("bert-mean")[0], status=1)
    assert "cannot generate" in batch.printed
    batch(TABLE, "--prompt", "{text}", "--truncate", status=1)
    assert "--truncate goes with --embed" in batch.printed


def test_batch_lines_embed_and_rerank(batch, encoder):
    bodies = {
        "/v1/embeddings": {"input": TEXTS[::2]},
        "/v1/rerank": {"query": "a", "documents": TEXTS[::2]},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    content = "\n".join(map(json.dumps, lines))

    def run(name):
        rows = batch(
            content, "--model", encoder(name)[0], *EXACT, "--overwrite", name="in.jsonl", status=3
        )
        return [row["response"]["body"] for row in rows]

    vectors, refused = run("bert-mean")
    expected = encoder("bert-mean")[1].encode(TEXTS[::2], batch_size=1)
    np.testing.assert_allclose([item["embedding"] for item in vectors["data"]], expected, atol=1e-4)
    assert "cannot rerank" in refused["error"]["message"]
    results = sorted(run("bert-pairs")[1]["results"], key=lambda item: item["index"])
    expected = encoder("bert-pairs")[1].predict([("a", text) for text in TEXTS[::2]], batch_size=1)
    np.testing.assert_allclose([item["relevance_score"] for item in results], expected, atol=1e-4)


def test_a_field_for_generating_means_nothing_to_a_line_that_embeds(batch, encoder):
    body = {"input": "a", "response_format": "float", "structured_outputs": 1}
    line = json.dumps({"custom_id": "a", "url": "/v1/embeddings", "body": body})
    (row,) = batch(line, "--model", encoder("bert-mean")[0], name="in.jsonl")
    assert row["response"]["body"]["data"][0]["embedding"]
