"""Tells one model from another by what it is, not by where it lies. Stored jobs record it."""

import hashlib
import json

from chairlift.models.model import Model


def fingerprint(model: Model) -> str:
    """One row of each matrix tells two tunings apart. That is too little to key weights by."""
    about = (
        model.tokenizer.definition,
        model.template.sources,
        sorted(model.eos_ids),
        model.sampling_defaults,
    )
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode() + model.config_text.encode())
    embedding, *layers, head = model.graph.ops
    for op in (embedding, head, *layers):
        for matrix in op.matrices:
            digest.update(matrix[0].raw().tobytes())
    return digest.hexdigest()
