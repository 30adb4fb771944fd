"""Tells one model from another by what it is, not by where it lies. Stored jobs record it."""

import hashlib
import json
from dataclasses import replace

from chairlift.models.model import Model


def fingerprint(model: Model) -> str:
    """One row of each matrix tells two tunings apart. That is too little to key weights by."""
    about = (
        model.tokenizer_text(),
        model.template.sources,
        sorted(model.eos_ids),
        model.sampling_defaults,
    )
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode() + model.config_text.encode())
    if head := model.head:  # the graph has its layers' matrices, and their paths must not count
        activations = [layer.activation for layer in head.layers]
        digest.update(repr((replace(head, layers=()), activations)).encode())
    embedding, *layers, output = model.graph.ops
    for op in (embedding, output, *layers):
        for matrix in op.matrices:
            digest.update(matrix[0].raw().tobytes())
    return digest.hexdigest()
