"""The models that a server with --on-demand offers: those that it was given, and the downloads."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chairlift.checkpoint.downloads import LocalModel, downloads, find
from chairlift.checkpoint.gguf_source import locate
from chairlift.config import EngineOptions
from chairlift.errors import ChairliftError, ModelError, WorkerError
from chairlift.inputs.description import ModelOutline
from chairlift.loading.loader import open_model, plan_load
from chairlift.loading.together import check_shared_options
from chairlift.protocol.models import Listing
from chairlift.server.settings import ModelSpec
from chairlift.workers.pool import OverLimit

log = logging.getLogger("chairlift")

ReadOutline = Callable[[LocalModel, str | None], ModelOutline]


class Offer(NamedTuple):
    spec: ModelSpec
    outline: ModelOutline

    @property
    def listing(self) -> Listing:
        names = self.spec.names or [self.spec.model]
        return Listing(names, [*(self.spec.options.lora or ())], self.outline)


class Catalog:
    """It reads a model's files again only when they have changed."""

    def __init__(
        self, named: Sequence[ModelSpec], options: EngineOptions, read_outline: ReadOutline
    ) -> None:
        """Downloads all that the `named` models need, or refuses. The rest get `options`."""
        check_shared_options([options, *(spec.options for spec in named)])
        self._named, self._options, self._read_outline = named, options, read_outline
        self._outlines: dict[tuple[LocalModel, str | None], ModelOutline | None] = {}
        for spec in named:
            others = spec.options.draft_model or spec.options.lora
            if others or locate(spec.model, spec.options.revision).remote:
                plan_load(open_model(spec.model, spec.options, spec.chat_template), spec.options)
            if not (local := files_of(spec)):
                raise ModelError(f"the files of {spec.model} cannot be found")
            self._outlines[local, spec.chat_template] = read_outline(local, spec.chat_template)

    def scan(self) -> list[Offer]:
        found = [(spec, local) for spec in self._named if (local := files_of(spec))]
        taken = {name for s in self._named for name in (s.name, *s.names, *(s.options.lora or ()))}
        paths = {local.path for _, local in found}
        for local in downloads():
            if local.name not in taken and local.path not in paths:
                found.append((ModelSpec(local.name, self._options), local))
        outlines = ((spec, self._outline(local, spec.chat_template)) for spec, local in found)
        return [Offer(spec, outline) for spec, outline in outlines if outline]

    def _outline(self, local: LocalModel, template: str | None) -> ModelOutline | None:
        if (local, template) not in self._outlines:
            try:
                self._outlines[local, template] = self._read_outline(local, template)
            except (WorkerError, OverLimit):  # which may pass, so the next scan tries again
                return None
            except ChairliftError:
                log.info("%s is not offered: `chairlift list` says why", local.name)
                self._outlines[local, template] = None
        return self._outlines[local, template]


def files_of(spec: ModelSpec) -> LocalModel | None:
    return find(spec.model, spec.options.revision)
