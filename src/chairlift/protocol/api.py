"""Every API's routes, and preparation: a pure function from a body to the engine's requests."""

from typing import Any

from chairlift.errors import ChairliftError, RequestError, brief
from chairlift.protocol import chat, completions, embeddings, tokens
from chairlift.protocol.errors import ApiError, openai_error
from chairlift.protocol.messages import routes as messages
from chairlift.protocol.models import Models
from chairlift.protocol.ollama import routes as ollama
from chairlift.protocol.responses import routes as responses
from chairlift.protocol.route import Context, Route
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared

_FOR_ROWS = [*chat.ROUTES, *completions.ROUTES, *embeddings.ROUTES]
ROUTES = [*_FOR_ROWS, *responses.ROUTES, *messages.ROUTES, *tokens.ROUTES, *ollama.ROUTES]


def prepare(route: Route, context: Context, body: Any) -> Any:
    """It takes as long as the body makes it, so the server and batch jobs call it in a worker."""
    try:
        return route.prepare(context, body)
    except ChairliftError:
        raise
    except RecursionError:
        raise RequestError("the request is nested too deeply") from None
    except Exception as error:  # what nobody foresaw is not the request's fault
        raise ApiError.of(error) from error


def prepare_row(models: Models, row: tuple[Any, Any]) -> Prepared:
    """A batch job's row is a URL and a body. It cannot use the agents' APIs."""
    url, body = row
    for route in _FOR_ROWS:
        if route.path == url:
            return prepare(route, Context(models), body)
    known = f"{chat.PATH}, {completions.PATH}, {embeddings.PATH} or {embeddings.RERANK_PATHS[0]}"
    raise ApiError(404, f"the url must be {known}, not {brief(url)}", param="url")


def error_body(path: str, error: ApiError) -> Object:
    """In the shape of the API that the path belongs to."""
    shapes = (r.error_body for r in ROUTES if path.startswith(r.path.partition("{")[0]))
    return next(shapes, openai_error)(error)
