"""What each type of block does to a conversation.

A hosted tool, which another provider ran, is shown as a function with its result.
"""

from typing import Any

from chairlift.chat.gallery import Viewer
from chairlift.chat.marks import join_parts
from chairlift.chat.parts import PartReader, refusal
from chairlift.chat.tools.history import joined
from chairlift.chat.transcript import Transcript
from chairlift.errors import brief
from chairlift.protocol.messages.tools import MessagesToolbox
from chairlift.protocol.schemas import Object
from chairlift.protocol.sealed import unseal

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_PASSED_OVER = ("redacted_thinking", "fallback", "mcp_tool_listing", "compaction")


class Conversation:
    """`effort` is the last that a system message has set."""

    def __init__(self, toolbox: MessagesToolbox, viewer: Viewer) -> None:
        self.transcript, self.toolbox = Transcript(viewer), toolbox
        self.effort: Any = None

    def read(self, messages: list[Object]) -> None:
        first, rest = self._compact(messages)
        last_user = max((i for i, m in enumerate(messages) if m.get("role") == "user"), default=0)
        for index, message in enumerate(rest, first):
            where = f"messages[{index}].content"
            match message:
                case {"role": "system"}:
                    shown = message.get("clear_at") != "next_user_message" or index > last_user
                    self._instruct(message, where, shown)
                case {"role": "user" | "assistant" as role, "content": content}:
                    self._add(role, PartReader(where).parts(content), where)
                case _:
                    problem = "needs content, and a role out of user, assistant and system"
                    raise refusal(f"messages[{index}]", problem)

    def _compact(self, messages: list[Object]) -> tuple[int, list[Object]]:
        """The last summary stands for all before it. Returns what follows it, and from where."""
        for index in reversed(range(len(messages))):
            blocks = messages[index].get("content")
            if not isinstance(blocks, list):
                continue
            for place in reversed(range(len(blocks))):
                match blocks[place]:
                    case {"type": "compaction", "content": str(summary)} as block:
                        where = f"messages[{index}].content"
                        for change in PartReader(where).parts(block.get("tool_changes") or []):
                            self._change_tools(change, where)
                        self.transcript.say("user", f"The conversation so far:\n{summary}")
                        rest = messages[index] | {"content": blocks[place + 1 :]}
                        return index, [rest, *messages[index + 1 :]]
        return 0, messages

    def _instruct(self, message: Object, where: str, shown: bool) -> None:
        match message:
            case {"output_config": {"effort": str(effort)}}:
                self.effort = effort
        reader, texts = self.transcript.reader(where), []
        for block in reader.parts(message.get("content") or []):
            if (change := self._change_tools(block, where)) is not None:
                texts.append(change)
            elif shown:
                texts.append(reader.part(block))
        if text := joined(*texts, gap="\n"):
            self.transcript.instruct(text, reader)

    def _add(self, role: str, blocks: list[Any], where: str) -> None:
        transcript, reader = self.transcript, self.transcript.reader(where)
        texts: list[str] = []
        # A cited answer is split into blocks in mid-sentence.
        cited = any(isinstance(block, dict) and block.get("citations") for block in blocks)
        gap = "" if role == "assistant" and cited else "\n"

        def say() -> None:
            if texts:
                transcript.say(role, join_parts(texts, gap), reader)
                texts.clear()

        for block in blocks:
            kind = block.get("type") if isinstance(block, dict) else None
            match role, block:
                case _ if kind in _PASSED_OVER:
                    pass
                case "assistant", {"type": "thinking"}:
                    text = reader.text(block.get("thinking") or "")
                    transcript.think(text or unseal(block.get("signature")))
                case "assistant", {"id": str(identity), "name": str(name)} if kind in _CALLS:
                    if server := block.get("server_name"):
                        name = f"{server}__{name}"
                    transcript.call(identity, name, block.get("input"))
                case "user", {"type": "tool_result", "tool_use_id": str(identity)}:
                    transcript.result(identity, self._result(block, where))
                case _, {"tool_use_id": str(identity)} if str(kind).endswith("_tool_result"):
                    if role == "assistant":  # what it said before the result stays before it
                        say()
                    transcript.result(identity, self._result(block, where), hosted=True)
                case _ if kind in ("thinking", *_CALLS) or str(kind).endswith("tool_result"):
                    problem = f"has a {brief(kind)} block that lacks a field or has the wrong role"
                    raise refusal(where, problem)
                case _ if (change := self._change_tools(block, where)) is not None:
                    texts += filter(None, [change])
                case _:
                    texts.append(reader.part(block))
        say()

    def _result(self, block: Object, where: str) -> str:
        reader = self.transcript.reader(where)

        def text(part: Any) -> str:
            match part:
                case {"type": "tool_reference", "tool_name": str(name)}:
                    return self.toolbox.offer([name], self.transcript.answered)
                case {"tool_references": [*references]}:
                    return "\n".join(map(text, references))
            return reader.part(part) if block["type"] == "tool_result" else reader.fields(part)

        said = join_parts(map(text, reader.parts(block.get("content") or "")))
        return f"Error: {said}" if block.get("is_error") else said

    def _change_tools(self, block: Any, where: str) -> str | None:
        """What tells the model of it, or None if the block is no change of tools."""
        toolbox, late = self.toolbox, self.transcript.answered
        match block:
            case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                told = toolbox.offer(toolbox.declare(definition, where), late)
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                told = toolbox.offer([name], late)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                told = toolbox.withdraw([name], late)
            case {"type": "tool_addition" | "tool_removal"}:  # of an MCP server's tools
                told = ""
            case _:
                return None
        return told if late else ""  # before the model's first turn, the list says it all
