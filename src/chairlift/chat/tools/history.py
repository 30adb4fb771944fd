"""The rewritings of a conversation that several templates need."""

from typing import Any, NamedTuple

from chairlift.chat.marks import join_parts

Message = dict[str, Any]
Messages = list[Message]

SYSTEM_ROLES = ("system", "developer")
REASONING = ("reasoning_content", "reasoning", "thinking")


class Step(NamedTuple):
    message: Message
    results: Messages  # in the order of the message's calls, each with its function's name
    current: bool  # no user has spoken since


def steps(messages: Messages) -> list[Step]:
    """Templates write no ids, so a model can match results to calls only by order or by name."""
    asked = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)
    found: list[Step] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool" and found and "tool_calls" in found[-1].message:
            found[-1].results.append(message)
        elif message["role"] == "tool":  # a client has cut its call from the history
            told = {"role": "user", "content": f"A result from a tool:\n{message['content']}"}
            found.append(Step(told, [], index > asked))
        else:
            found.append(Step(message, [], index > asked))
    return [step._replace(results=_matched(step)) if step.results else step for step in found]


def _matched(step: Step) -> Messages:
    calls = step.message["tool_calls"]
    by_id = {str(call["id"]): index for index, call in enumerate(calls) if "id" in call}
    placed = [
        (by_id.get(str(result.get("tool_call_id")), min(index, len(calls) - 1)), result)
        for index, result in enumerate(step.results)
    ]
    placed.sort(key=lambda pair: pair[0])
    return [result | {"name": calls[index]["function"]["name"]} for index, result in placed]


def one_call_each(messages: Messages) -> Messages:
    """Each call in a message of its own, followed by its result. Text beside them goes first."""
    written: Messages = []
    for message, results, _ in steps(messages):
        if "tool_calls" not in message:
            written.append(message)
            continue
        if message["content"]:
            written.append(as_text(message, message["role"], message["content"]))
            message = {"role": message["role"], "tool_calls": message["tool_calls"]}
        written += calls_apart(message, results)
    return written


def calls_apart(message: Message, results: Messages) -> Messages:
    """The first call keeps the message's other fields, such as its reasoning."""
    written: Messages = []
    for call in message["tool_calls"]:
        written.append(message | {"content": "", "tool_calls": [call]})
        message = {"role": message["role"]}
        if results and results[0]["name"] == call["function"]["name"]:
            written.append(results.pop(0))
    return written + results


def functions(message: Message) -> list[tuple[str, Any]]:
    called = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], function["arguments"]) for function in called]


def reasoning(message: Message) -> str:
    return next((text for key in REASONING if isinstance(text := message.get(key), str)), "")


def with_reasoning(message: Message, key: str, text: str) -> Message:
    return message | {key: text} if text else message


def as_text(message: Message, role: str, content: str) -> Message:
    """Without its calls, which `content` spells out."""
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"role": role, "content": content}


def with_notice(messages: Messages, notice: str) -> Messages:
    if messages[0]["role"] in SYSTEM_ROLES:
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{notice}"}, *messages[1:]]
    return [{"role": "system", "content": notice}, *messages]


def with_one_system_message(messages: Messages) -> Messages:
    said = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    return [{"role": "system", "content": joined(*said)}, *others] if said else others


def joined(*texts: str, gap: str = "\n\n") -> str:
    return join_parts(filter(None, texts), gap)
