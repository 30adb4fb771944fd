"""Preparation in the test's own process, where it is quick to start and can be watched."""

import pickle

from chairlift.batch import preparation, requests
from chairlift.protocol.api import ROUTES, prepare, prepare_row
from chairlift.protocol.history import History, LocalStore
from chairlift.protocol.models import Models
from chairlift.protocol.route import Context
from chairlift.protocol.writer import Prepared

CHAT, EMBEDDINGS, RERANK = "/v1/chat/completions", "/v1/embeddings", "/v1/rerank"


class Api:
    """Every route, with no engine."""

    def __init__(self, models):
        self.models, self._store = Models(models), LocalStore()

    def history(self):
        return History(self._store, "key")

    def open(self, path, body):
        """The writer of the reply, or the reply itself if it needs no engine."""
        (route,) = (route for route in ROUTES if route.path == path)
        context = Context(self.models, history=self.history())
        prepared = prepare(route, context, body)
        if isinstance(prepared, Prepared):
            return pickle.loads(pickle.dumps(prepared)).writer(context)
        return prepared

    def tokenize(self, body):
        return self.open("/tokenize", body)


class _NoPool:
    def __init__(self, module):
        self.close = lambda: None

    def __class_getitem__(cls, state):
        return cls

    def start(self, state):
        self._state = state

    def run(self, function, *arguments):
        return pickle.loads(pickle.dumps(function(self._state, *arguments)))


def prepare_rows_here(monkeypatch):
    """For jobs that run in this process. Gives the bodies of the requests that they make."""
    bodies = []

    def watched(models, row):
        bodies.append(row[1])
        return prepare_row(models, row)

    monkeypatch.setattr(preparation, "WorkerPool", _NoPool)
    monkeypatch.setattr(requests, "prepare_row", watched)
    return bodies
