"""From a checkpoint's model to the description that the rest of the program works from."""

import json
from dataclasses import replace

from chairlift.chat.gallery import Viewer
from chairlift.inputs.description import HeadDescription, ModelDescription
from chairlift.loading.outlining import outline_of
from chairlift.models.head import Head
from chairlift.models.model import Model


def describe(
    model: Model,
    max_model_len: int,
    name: str | None = None,
    control_tokens: bool = False,
    max_image_tokens: int | None = None,
    fetches: bool = False,
) -> ModelDescription:
    config = json.loads(model.config_text)
    return ModelDescription(
        name=name or model.name,
        root=model.name,
        task=model.task,
        vocabulary=model.graph.vocabulary,
        width=model.graph.output.width,
        context=model.graph.context,
        max_model_len=max_model_len,
        outline=outline_of(
            model.name, config, model.graph, model.head, model.template, bool(model.vision)
        ),
        tokenizer=model.tokenizer,
        template=model.template,
        control_tokens=control_tokens,
        adapters={adapter.name: adapter.digest for adapter in model.graph.adapters},
        adapter_templates=model.adapter_templates,
        head=_described(model.head) if model.head else HeadDescription(),
        viewer=replace(_viewer(model, max_model_len, max_image_tokens), fetches=fetches),
        eos_ids=_eos_ids(model),
        sampling_defaults=model.sampling_defaults,
        stop=model.rules.stop,
        logit_bias=model.rules.logit_bias,
        banned_runs=model.rules.banned_runs,
    )


def _described(head: Head) -> HeadDescription:
    return HeadDescription(
        prompts=head.prompts,
        default_prompt=head.default_prompt,
        pair_template=head.pair_template,
        needs_template=bool(head.answers),
        normalises=head.normalises,
        raw_scores=head.raw_scores,
    )


def _viewer(model: Model, context: int, most_tokens: int | None) -> Viewer:
    if not model.vision:
        return Viewer(why_blind=model.why_blind)
    tiling = model.vision.tiling
    token = model.tokenizer.token_id(tiling.token)
    if token is None or token >= model.graph.vocabulary:  # no table is read at it
        token = model.vision.stand_in
    return Viewer(tiling=tiling, most_tokens=most_tokens, context=context, token=token)


def _eos_ids(model: Model) -> frozenset[int]:
    """The tokens that end an answer: the checkpoint's, as the chat templates correct them.

    `model.eos_ids` stays uncorrected, because stored jobs record its fingerprint.
    """
    templates, added = (model.template, *model.adapter_templates.values()), model.tokenizer.added
    stops = {added.get(token, -1) for template in templates for token in template.stops}
    markup = {added.get(token, -1) for template in templates for token in template.markup}
    ends = (model.eos_ids | model.turn_ends | stops) - markup
    return frozenset(token for token in ends if 0 <= token < model.graph.vocabulary)
