"""Replies made of blocks that open, grow and close, as Responses and Messages have them."""

from abc import abstractmethod

from chairlift.chat.events import Call, Finished, Reasoning, Text, Turn
from chairlift.chat.request import ChatRequest
from chairlift.files.json import to_json
from chairlift.messages import GenerationRequest
from chairlift.protocol.exchange import Encode, Streamable
from chairlift.protocol.schemas import Object
from chairlift.protocol.target import Target
from chairlift.request import Choice

Block = Reasoning | Text | Call


class BlocksExchange(Streamable):
    """A whole reply is the blocks that its stream would have left."""

    def __init__(self, target: Target, request: ChatRequest, stream: bool) -> None:
        self._turn = Turn(target.inputs, request)
        super().__init__(target, [self._turn.job], stream)
        self._blocks: list[Block] = []
        self._finished: Finished | None = None

    def lazy_reply(self) -> Object:
        if not self._finished:
            (job,) = self.requests
            self._chunks(job, 0, self.results[job].choices[0])
        return self._whole()

    def frame(self, chunk: Object, encode: Encode = to_json) -> str:
        return f"event: {chunk['type']}\ndata: {encode(chunk)}\n\n"

    @abstractmethod
    def _opened(self, index: int, block: Block) -> list[Object]: ...

    @abstractmethod
    def _grown(self, index: int, piece: Block) -> list[Object]: ...

    @abstractmethod
    def _closed(self, index: int, block: Block) -> list[Object]: ...

    @abstractmethod
    def _whole(self) -> Object: ...

    def _chunks(self, job: GenerationRequest, index: int, delta: Choice) -> list[Object]:
        chunks = []
        for event in self._turn.read(index, delta):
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
