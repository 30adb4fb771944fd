"""A model's outline: from one that is open, or from its files without its tokenizer or weights."""

from collections.abc import Mapping
from typing import Any

from chairlift.chat.template import ChatTemplate
from chairlift.checkpoint import tags
from chairlift.checkpoint.downloads import LocalModel
from chairlift.checkpoint.folder import read_json
from chairlift.checkpoint.gguf import read_header
from chairlift.checkpoint.views import NO_FILE
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Linear, Lookup
from chairlift.graph.work import usual_dtype
from chairlift.inputs.description import ModelOutline
from chairlift.models.gguf.graph import graph_of
from chairlift.models.gguf.tokenizer import templates, vocabulary_of
from chairlift.models.head import Head
from chairlift.models.model import graph_in_folder, vision_for_gguf
from chairlift.models.sentence_transformers import read_head
from chairlift.models.tokenizer_files import TokenizerFiles


def read_outline(local: LocalModel, chat_template: str | None = None) -> ModelOutline:
    """It raises ModelError for a model that cannot run, and never asks the hub."""
    if local.path.is_dir():
        config, files = read_json(local.path / "config.json"), TokenizerFiles(local.path)
        head = read_head(local.name, config, local.path.joinpath)
        graph, head, (vision, _) = graph_in_folder(
            local.path, config, head, files.settings(), local.path.joinpath
        )
        sources, sees = files.chat_templates(), bool(vision)
    else:
        header = read_header([path for path, _, _ in local.files])
        graph, config, head = graph_of(header)
        vocabulary_of(header.metadata)
        sources, sees = templates(header.metadata), bool(vision_for_gguf(header)[0])
    template = ChatTemplate({"default": chat_template} if chat_template else sources, {})
    return outline_of(local.name, config, graph, head, template, sees)


def outline_of(
    name: str,
    config: Mapping[str, Any],
    graph: Graph,
    head: Head | None,
    template: ChatTemplate,
    sees: bool,
) -> ModelOutline:
    linears = graph.each(Linear)
    paths = {op.weight.path for op in linears} - {NO_FILE}
    statuses, first = [path.stat() for path in paths], linears[0].weight.path
    matrices = {matrix for op in graph.ops for matrix in op.matrices}
    matrices |= {op.table for op in graph.each(Lookup)}
    is_gguf, tag = first.suffix != ".safetensors", tags.tag_of(first.name)
    source = None if head else template.sources.get("default")
    return ModelOutline(
        root=name,
        task=head.task if head else "generate",
        family=config["model_type"],
        format="gguf" if is_gguf else "safetensors",
        precision=tag if is_gguf and tag != first.name else usual_dtype(graph),
        parameters=sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices),
        bytes=sum(status.st_size for status in statuses),
        modified=max(status.st_mtime for status in statuses),
        context=graph.context,
        width=graph.output.x.width,
        vocabulary=graph.vocabulary,
        chat_template=source,
        thinks=bool(source) and template.reasons({}, template.markup),
        sees=sees,
    )
