"""Content that is text or a list of parts, as in Responses and Messages."""

from typing import Any

from chairlift.errors import RequestError, brief


def text_of(content: Any, where: str) -> str:
    return "\n".join(part_text(part, where) for part in parts_of(content, where))


def result_text(content: Any, where: str) -> str:
    """A tool's picture is named and not refused, or every later turn would be refused too."""
    return "\n".join(part_text(part, where, lenient=True) for part in parts_of(content, where))


def parts_of(content: Any, where: str) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise refusal(where, "must be text or a list of parts")
    return content


def part_text(part: Any, where: str, lenient: bool = False) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            if lenient:
                return f"[{kind} left out: this model reads only text]"
            raise refusal(where, f"has a part of type {brief(kind)}, and only text is supported")
    raise refusal(where, "has a part with no type or no text")


def refusal(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}", param=where.partition("[")[0])
