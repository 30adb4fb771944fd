"""What each type of item does to a conversation.

Any tool's call in a history is shown as a function's, so that its text reaches the model. That
holds for the hosted tools too, which another provider ran and this server cannot.
"""

from typing import Any

from chairlift.chat.gallery import Viewer
from chairlift.chat.parts import PartReader, refusal
from chairlift.chat.tools.dialect import to_text
from chairlift.chat.tools.history import joined
from chairlift.chat.transcript import Transcript
from chairlift.errors import brief
from chairlift.protocol.history import History
from chairlift.protocol.responses.built_in import BUILT_IN, call_arguments
from chairlift.protocol.responses.tools import ResponsesToolbox, flat_name
from chairlift.protocol.schemas import Object
from chairlift.protocol.sealed import unseal

_OUTPUT_PARTS = ("text", "input_text", "output_text", "input_image", "input_file")
# For each tool's call: the fields that were its arguments, and any that hold its result.
_CALLS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "clock_call": ((), ()),
    "code_interpreter_call": (("code",), ("outputs",)),
    "computer_call": (("action", "actions"), ()),
    "file_search_call": (("queries",), ("results",)),
    "image_generation_call": (("revised_prompt",), ("error",)),
    "program": (("code",), ()),
    "video_metadata_call": (("video_id", "file_id"), ()),
    "video_read_call": (("video_id", "file_id", "start_seconds", "end_seconds"), ()),
    "web_search_call": (("action",), ("results",)),
}
_OUTPUTS = {
    *(f"{kind}_output" for kind, (_, results) in _CALLS.items() if not results),
    *(f"{kind}_call_output" for kind in ("shell", "local_shell", "apply_patch")),
}
_PASSED_OVER = ("mcp_list_tools", "reasoning_deadline", "compaction_trigger")
_NEEDS = {
    "message": "content, and a role out of system, developer, user and assistant",
    "function_call": "call_id and name",
    "custom_tool_call": "call_id and name",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "mcp_call": "name",
    "mcp_approval_request": "name",
    "additional_tools": "tools",
    "tool_search_output": "tools",
    "current_time_reminder": "current_time",
}


class Conversation:
    """`settings` are those that an update among the items has changed."""

    def __init__(self, toolbox: ResponsesToolbox, history: History, viewer: Viewer) -> None:
        self.transcript, self.toolbox = Transcript(viewer), toolbox
        self.settings: Object = {}
        self.items: list[Object] = []
        self._history = history

    def read(self, items: list[tuple[str, Object]]) -> None:
        """Each item comes with the name that an error gives it."""
        for where, item in items:
            self._add(item, where)
            self.items.append(item)
        match items[-1]:  # here these ask for what only a provider can do
            case where, {"type": "compaction_trigger"}:
                raise refusal(where, "is a compaction_trigger: ask for a summary in a message")
            case where, {"type": "mcp_approval_response", "approve": True}:
                raise refusal(
                    where, "is an mcp_approval_response, and no MCP server is called here"
                )

    def _add(self, item: Object, where: str) -> None:
        transcript, kind = self.transcript, item.get("type") or "message"
        if not isinstance(kind, str):
            raise refusal(where, f"has the type {brief(kind)}, which is not text")
        reader = self.transcript.reader(f"{where}.content" if kind == "message" else where)
        match kind, item:
            case "message", {"role": "system" | "developer", "content": content}:
                transcript.instruct(reader.text(content), reader)
            case "message", {"role": "assistant", "content": None}:  # as beside a call
                pass
            case "message", {"role": "user" | "assistant" as role, "content": content}:
                transcript.say(role, reader.text(content), reader)
            case "reasoning", _:
                transcript.think(self._reasoning(item, reader))
            case "additional_tools", {"tools": [*tools]}:
                names = self.toolbox.declare(tools, f"{where}.tools")
                self._tell(self.toolbox.offer(names, transcript.answered))
            case "configuration_update", _:
                self._update(item, where)
            case "current_time_reminder", {"current_time": str(time)}:
                transcript.instruct(f"The time is now {time}.")
            case "compaction", _:
                raise refusal(
                    where,
                    "is a compaction, which only the provider that encrypted it can read: send "
                    "the items that it stands for, or a summary as a message",
                )
            case _ if kind in _PASSED_OVER or self._call(kind, item, where):
                pass
            case _ if self._output(kind, item, where):
                pass
            case _ if kind in _NEEDS:
                raise refusal(where, f"is of type {brief(kind)}, and needs {_NEEDS[kind]}")
            case _:
                problem = f"is of type {brief(kind)}, which is not supported"
                transcript.say("user", reader.unknown(item, problem), reader)

    def _reasoning(self, item: Object, reader: PartReader) -> str:
        """Clients keep different fields of it. A summary is the last resort."""
        return (
            reader.text(item.get("content") or "")
            or unseal(item.get("encrypted_content"))
            or reader.text((self._history.find(item.get("id")) or {}).get("content") or "")
            or reader.text(item.get("summary") or "")
        )

    def _call(self, kind: str, item: Object, where: str) -> bool:
        """Whether the item was a call."""
        transcript, tool = self.transcript, kind.removesuffix("_call")
        identity = str(item.get("call_id") or item.get("id") or where)
        match kind, item:
            case "function_call", {"call_id": str(), "name": str()}:
                transcript.call(identity, flat_name(item), item.get("arguments"))
            case "custom_tool_call", {"call_id": str(), "name": str()}:
                transcript.call(identity, flat_name(item), {"input": item.get("input") or ""})
            case "mcp_call" | "mcp_approval_request", {"name": str(name)}:
                name = flat_name({"name": name, "namespace": item.get("server_label")})
                transcript.call(identity, name, item.get("arguments"))
                if kind == "mcp_call":
                    self._hosted_result(identity, item, ("output", "error"), where)
            case _ if tool in BUILT_IN:
                transcript.call(identity, tool, call_arguments(tool, item))
            case _ if kind in _CALLS:
                arguments, results = _CALLS[kind]
                transcript.call(identity, tool, _given(item, arguments))
                if results:
                    self._hosted_result(identity, item, results, where)
            case _:
                return False
        return True

    def _hosted_result(
        self, identity: str, item: Object, fields: tuple[str, ...], where: str
    ) -> None:
        reader = self.transcript.reader(where)
        text = reader.fields([item.get(field) for field in fields])
        if item["type"] == "image_generation_call" and item.get("result"):
            text = reader.note("image")
        status = f"Status: {item.get('status') or 'completed'}. The history has no result."
        self.transcript.result(identity, text or status, hosted=True)

    def _output(self, kind: str, item: Object, where: str) -> bool:
        """Whether the item was a call's output."""
        transcript, reader = self.transcript, self.transcript.reader(f"{where}.output")
        identity, name = item.get("call_id"), kind.removesuffix("_output").removesuffix("_call")
        match kind, item:
            case "function_call_output" | "custom_tool_call_output", {"output": output}:
                name = str(flat_name(item) or "")
                is_part = isinstance(output, dict) and output.get("type") in _OUTPUT_PARTS
                is_value = not (is_part or isinstance(output, str | list | None))
                text = to_text(output) if is_value else reader.text(output or "")
            case "tool_search_output", {"tools": [*tools]}:
                names = self.toolbox.declare(tools, f"{where}.tools", found=True)
                text = self.toolbox.offer(names, transcript.answered) or "No function was found."
            case "mcp_approval_response", _:
                identity = item.get("approval_request_id")
                verdict = "The user allows it." if item.get("approve") else "The user refuses it."
                text = joined(verdict, reader.fields(item.get("reason")), gap=" ")
            case _ if kind in _OUTPUTS:
                identity = identity or item.get("id")
                failed = "Status: failed" if item.get("status") == "failed" else ""
                text = reader.fields([failed, item.get("output"), item.get("result")])
                text = text or f"Status: {item.get('status') or 'completed'}"
            case _:
                return False
        if identity:
            transcript.result(str(identity), text, hosted=item.get("execution") == "server")
        else:
            transcript.result_of(name, text)
        return True

    def _update(self, item: Object, where: str) -> None:
        for group, name in (("reasoning", "effort"), ("text", "format")):
            if isinstance(item.get(group), dict) and name in item[group]:
                self.settings[name] = item[group][name]
        changes, toolbox, late = item.get("tools") or {}, self.toolbox, self.transcript.answered
        if isinstance(changes, dict):
            changes = changes | {name: changes.get(name) or [] for name in ("add", "remove")}
        match changes:
            case {"replace": [*entries]}:
                added = self._entries(entries, f"{where}.tools.replace")
                removed = sorted(toolbox.names - set(added))
            case {"add": [*entries], "remove": [*references]}:
                added = self._entries(entries, f"{where}.tools.add")
                removed = [name for each in references for name in toolbox.referred(each)]
            case _:
                raise refusal(f"{where}.tools", "must have lists as add and remove, or as replace")
        self._tell(joined(toolbox.withdraw(removed, late), toolbox.offer(added, late)))

    def _entries(self, entries: Any, where: str) -> list[str]:
        names = []
        for entry in entries:
            match entry:
                case {"reference": reference}:
                    names += self.toolbox.referred(reference)
                case {"definition": definition}:
                    names += self.toolbox.declare([definition], where)
                case _:
                    raise refusal(where, "has an entry with no reference and no definition")
        return names

    def _tell(self, change: str) -> None:
        """Before the model's first turn, the list of tools says it all."""
        if change and self.transcript.answered:
            self.transcript.instruct(change)


def _given(item: Object, fields: tuple[str, ...]) -> Object:
    return {field: item[field] for field in fields if item.get(field) is not None}
