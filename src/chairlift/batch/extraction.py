"""The work of `--fields`, whose dates and numbers are read as each row writes them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from chairlift.batch.fields import Fields, item_of, names_of_type, read_answer
from chairlift.batch.requests import Generation
from chairlift.batch.spec import JobSpec
from chairlift.batch.tasks import Answer, Answerer
from chairlift.batch.written import (
    DATE_PATTERN,
    check_year,
    iso_date,
    mended,
    mentions_a_date,
    order_in,
)
from chairlift.engine.rounds import Rounds
from chairlift.files.values import as_json
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol.models import Models
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared

log = logging.getLogger("chairlift")


class Extraction(Generation):
    def __init__(self, spec: JobSpec, fields: Fields, sample: Iterable[str]) -> None:
        """The `sample` of prompts is read only if it has to show the order of day and month."""
        super().__init__(spec, fields)
        self._form = deepcopy(spec.defaults["response_format"])
        schema = self._form["json_schema"]["schema"]
        self._dates, self._numbers = names_of_type(schema, "date"), names_of_type(schema, "number")
        self._optional = {name for name in self._dates if "anyOf" in schema["properties"][name]}
        self._order = spec.dates
        if self._dates and not self._order and (order := order_in(sample)):
            log.info("reading dates as %s, as the input's own show: --dates changes that", order)
            self._order = order
        for item in (item_of(schema["properties"][name]) for name in self._dates):
            item.pop("format", None)
            item["pattern"] = DATE_PATTERN

    @property
    def converts(self) -> bool:
        return bool(self._dates or self._numbers)

    def request(self, content: str | list[Object], ordinal: int) -> tuple[str, Object]:
        url, body = super().request(content, ordinal)
        return url, body | {"response_format": self._form}

    def start(self, loaded: Sequence[InputProcessor], models: Models) -> Rounds[Answerer]:
        answerer = yield from super().start(loaded, models)
        return answerer._replace(answer=partial(self._converted, loaded[0], models))

    def _converted(
        self, inputs: InputProcessor, models: Models, prepared: Prepared
    ) -> Rounds[Answer]:
        answer = yield from self._answer(models, prepared)
        if answer.error:
            return answer
        (request,) = prepared.requests
        values, prompt = read_answer(answer.cells["answer"]), inputs.shown(request)
        taken = [value for value in values.values() if type(value) in (int, float)]
        for name in self._numbers:
            values[name] = _each(partial(mended, text=prompt, taken=taken), values[name])
        read_date = partial(self._date, prompt, bool(request.tiles))
        for name in self._dates:
            try:
                values[name] = _each(read_date, values[name])
            except ValueError as error:  # the other fields are kept
                may_be_null = name in self._optional and isinstance(values[name], str)
                values[name] = None
                if not may_be_null or request.tiles or mentions_a_date(prompt):
                    answer = answer._replace(error=str(error))
        text = as_json(values, ascii_only=False)
        return answer._replace(cells=answer.cells | {"answer": text} | self._fields.cells(text))

    def _date(self, prompt: str, has_pictures: bool, answer: str) -> str:
        iso = iso_date(answer, prompt, self._order)
        if not has_pictures:  # which may show the year
            check_year(iso, prompt)
        return iso


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [*map(convert, value)]
    return None if value is None else convert(value)
