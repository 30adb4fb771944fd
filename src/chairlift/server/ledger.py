"""The server's memory, in bytes: its limit, and what has been set aside for whom."""

import psutil

from chairlift import machine
from chairlift.errors import OptionError

_FOR_REQUESTS = 64 * 2**20  # bodies, replies, and the workers that prepare them
_FOR_EACH_TOKEN = 2048  # of a vocabulary


def tokenizer_bytes(vocabulary: int) -> int:
    """For the server's copy, the workers' copy, and the index that grammars use."""
    return _FOR_EACH_TOKEN * vocabulary


class Ledger:
    """A model's KV pool counts as full, so the real use stays below the sum."""

    def __init__(self, limit: int | None) -> None:
        """It counts the server's own processes as they are now, before any model is loaded."""
        server = psutil.Process()
        resident = sum(each.memory_info().rss for each in (server, *server.children()))
        self.limit = limit or machine.available_memory() + resident
        self.capacity = self.limit - resident - _FOR_REQUESTS  # for all the models
        if self.capacity <= 0:
            raise OptionError(
                f"the server itself takes {(resident + _FOR_REQUESTS) >> 20} MiB, which leaves "
                f"no room for a model in {self.limit >> 20} MiB: raise --memory-limit"
            )
        self.held: dict[str, int] = {}  # by model

    @property
    def free(self) -> int:
        return self.capacity - sum(self.held.values())
