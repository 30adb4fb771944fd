"""The labeller for a problem and the models at hand."""

from collections.abc import Sequence

from chairlift.errors import RequestError
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.method import VERSION, Labeller
from chairlift.labelling.multi import MultiLabeller
from chairlift.labelling.problem import Problem
from chairlift.labelling.single import SingleLabeller


def labeller_for(
    problem: Problem, models: Sequence[InputProcessor], version: int = VERSION
) -> Labeller:
    by_task = {inputs.model.task: inputs for inputs in models}
    if reranker := by_task.get("rerank"):
        raise RequestError(
            f"{reranker.model.name} is a reranker: labels need a language model or an embedder",
            param="model",
        )
    language, embedder = by_task.get("generate"), by_task.get("embed")
    if problem.multi_label:
        return MultiLabeller(problem, language, embedder)
    return SingleLabeller(problem, language, embedder, version)
