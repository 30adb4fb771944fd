"""The trials of a model that embeds or reranks."""

import numpy as np

from chairlift.check.findings import Finding, Report
from chairlift.check.generating import LOAD
from chairlift.check.tasks import RELATED
from chairlift.llm.llm import LLM

CLOSEST = "the related text comes first"

_QUERIES, _TEXTS = [*RELATED], [*RELATED.values()]


def examine_embedder(llm: LLM, report: Report) -> None:
    prompts = llm.inputs.model.head.prompts
    asking = "query" if "query" in prompts else None
    telling = next((name for name in ("document", "passage") if name in prompts), None)
    alone = llm.embed(_TEXTS[0], prompt_name=telling)[0]
    queries, texts = llm.embed(_QUERIES, prompt_name=asking), llm.embed(_TEXTS, prompt_name=telling)
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(texts, axis=1))
    _judge(queries @ texts.T / lengths, np.array_equal(alone, texts[0]), report)


def examine_reranker(llm: LLM, report: Report) -> None:
    (alone,) = llm.rerank(_QUERIES[0], _TEXTS[:1])
    scores = np.zeros((len(_QUERIES), len(_TEXTS)))
    for row, query in enumerate(_QUERIES):
        for ranked in llm.rerank(query, _TEXTS):
            scores[row, ranked.index] = ranked.score
    _judge(scores, alone.score == scores[0, 0], report)


def _judge(scores: np.ndarray, same: bool, report: Report) -> None:
    """`scores` has a row for each query, and its related text is on the diagonal."""
    for index, (query, row) in enumerate(zip(_QUERIES, scores, strict=True)):
        raw = "\n".join(f"{score:.4f} {text}" for score, text in zip(row, _TEXTS, strict=True))
        if not np.isfinite(row).all() or row.min() == row.max():
            report(Finding(CLOSEST, "fault", "the scores say nothing of the texts", query, raw))
        elif row.argmax() != index:
            report(Finding(CLOSEST, "wrong", "another text came first", query, raw))
        else:
            report(Finding(CLOSEST, "ok", "", query, raw))
    reason = "" if same else "a text among others does not get what it got alone"
    report(Finding(LOAD, "ok" if same else "fault", reason, _TEXTS[0]))
