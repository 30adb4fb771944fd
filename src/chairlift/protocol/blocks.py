"""Replies made of blocks that open, grow and close, as Responses and Messages have them."""

from abc import abstractmethod

from chairlift.chat.events import Call, EventReader, Finished, Reasoning, Text
from chairlift.messages import GenerationRequest
from chairlift.protocol.encoding import joined_json
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared, StreamWriter, ToJson
from chairlift.request import Choice

Block = Reasoning | Text | Call


class BlocksWriter(StreamWriter):
    """A whole reply is the blocks that its stream would have left."""

    def __init__(self, prepared: Prepared, context: Context, include_reasoning: bool) -> None:
        super().__init__(prepared, context)
        self._events = EventReader(include_reasoning)
        self._blocks: list[Block] = []
        self._finished: Finished | None = None

    def _lazy_reply(self) -> Object:
        if not self._finished:
            (request,) = self.requests
            self._chunks(request, 0, self.choices(request)[0])
        return self._whole()

    def _frame(self, chunk: Object, to_json: ToJson = joined_json) -> str:
        return f"event: {chunk['type']}\ndata: {to_json(chunk)}\n\n"

    @abstractmethod
    def _opened(self, index: int, block: Block) -> list[Object]: ...

    @abstractmethod
    def _grown(self, index: int, piece: Block) -> list[Object]: ...

    @abstractmethod
    def _closed(self, index: int, block: Block) -> list[Object]: ...

    @abstractmethod
    def _whole(self) -> Object: ...

    def _chunks(self, request: GenerationRequest, index: int, delta: Choice) -> list[Object]:
        chunks = []
        for event in self._events.read(index, delta):
            if isinstance(event, Finished):
                chunks += [] if self._blocks else self._add(Text(""))  # clients count on one
                self._finished = event
                chunks += self._close_last()
            else:
                chunks += self._add(event)
        return chunks

    def _add(self, piece: Block) -> list[Object]:
        blocks, chunks = self._blocks, []
        if blocks and not isinstance(piece, Call) and isinstance(last := blocks[-1], type(piece)):
            blocks[-1] = piece._replace(text=last.text + piece.text)
        else:
            chunks = self._close_last() + self._opened(len(blocks), piece)
            blocks.append(piece)
        return chunks + self._grown(len(blocks) - 1, piece)

    def _close_last(self) -> list[Object]:
        return self._closed(len(self._blocks) - 1, self._blocks[-1]) if self._blocks else []
