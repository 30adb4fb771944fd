"""Chat templates, rendered as transformers renders them."""

import json
import logging
import secrets
from collections.abc import Callable, Container, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chairlift.chat.effort import Effort, efforts_in, nearest
from chairlift.chat.messages import developer_as_system, each_text, normalise
from chairlift.chat.template_caps import TemplateCaps
from chairlift.chat.template_parts import PartsRenderer
from chairlift.chat.tools.definitions import checked_tools
from chairlift.chat.tools.dialect import Dialect
from chairlift.chat.tools.dialects import FALLBACK, dialect_of, takes_tools
from chairlift.chat.tools.history import Message, Messages, reasoning
from chairlift.chat.tools.prompt import announce_tools, supplement
from chairlift.chat.variables import Unread, switch
from chairlift.errors import ModelError, RequestError, brief
from chairlift.request import Conversation
from chairlift.text.reasoning import Markers, Thinking, thinking_after
from chairlift.text.tokenizer import check_unicode

log = logging.getLogger("chairlift")

_END = secrets.token_hex(12)
# In place of the model's own thought. After an empty one, it more often repeats its call.
_AFTER_A_RESULT = (
    "Okay, I have the result. Now I can answer the user, or call another function if that is "
    "needed."
)

Quote = Callable[[str, bool], str]  # of a text, and of whether the model itself wrote it


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class _Program:
    """One template, and what is known about it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], placeholder: str) -> None:
        tree = _ENVIRONMENT.parse(source)
        read = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        self._template = _ENVIRONMENT.from_string(tree)
        self._source = source
        self._defaults = {"add_generation_prompt": True, "documents": None, **special_tokens}
        self.run: Callable[[dict[str, Any]], str] = self._run
        if placeholder:
            self.run = PartsRenderer(self._run, self._defaults, placeholder).render
        self.caps = TemplateCaps(self._probe)
        self.dialect = dialect_of(source) or FALLBACK
        self.efforts = self.dialect.efforts or efforts_in(source, read)
        self._second_switch = "thinking" in read and "enable_thinking" not in read
        self._reasons = self.dialect.markers.closing in source
        self.unread = Unread(read, can_think=self._reasons or self.dialect.thinks_unasked)

    def markers(self, variables: Mapping[str, Any]) -> Markers:
        asked = bool(variables.get("thinking", variables.get("enable_thinking")))
        markers = self.dialect.markers_in(self._source, asked)
        return markers.as_empty_in(self._unthinking) or markers

    @cached_property
    def _unthinking(self) -> str:
        """A prompt with thinking off, which many templates end with empty reasoning."""
        try:
            return self._probe([{"role": "user", "content": "Hi"}], enable_thinking=False)
        except RequestError:
            return ""

    def prompt(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """With each turn's reasoning where the model wrote it, if it is to reason now."""
        if self._second_switch and "enable_thinking" in variables:
            variables = {"thinking": variables["enable_thinking"], **variables}
        continued = switch(variables, "continue_final_message")
        write = self._left_open if continued else self._whole
        context = self._context(messages, variables)
        text, markers = write(context), self.markers(variables)
        thinking = thinking_after(text, markers, self._reasons)
        unasked = self._second_switch and not variables.get("thinking")
        if thinking is Thinking.NO or unasked or self.caps.keeps_reasoning:
            return text
        knows_empty = markers.as_empty_in(self._unthinking) is not None
        inlined = [_with_reasoning_inline(message, markers, knows_empty) for message in messages]
        if inlined != messages:
            text = write(self._context(inlined, variables))
        # SmolLM3 was never taught to think after a result: if it may, it answers inside the tags.
        answers_result = messages[-1]["role"] == "tool" and context["add_generation_prompt"]
        if knows_empty and answers_result and thinking is Thinking.MAYBE and not continued:
            return text + markers.written(_AFTER_A_RESULT, "\n")
        return text

    def _context(self, messages: Messages, variables: Mapping[str, Any]) -> dict[str, Any]:
        """With the messages in a form of which the template refuses and drops nothing."""
        tools, caps = variables.get("tools"), self.caps
        if dialect_of(self._source):
            messages = caps.with_calls_kept(messages)
        elif not tools and any(map(_about_calls, messages)) and not caps.keeps_calls:
            messages = FALLBACK.spelled_out(messages)  # as they were taught
        messages, tools = supplement(messages, self._source, tools)
        messages = caps.with_roles_kept(messages)
        return {**self._defaults, **variables, "messages": messages, "tools": tools}

    def _run(self, context: dict[str, Any]) -> str:
        try:
            return self._template.render(context)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"the chat template refused the messages: {brief(str(error))}", param="messages"
            ) from None

    def _whole(self, context: dict[str, Any]) -> str:
        text = self.run(context)
        asked = self._second_switch and self._reasons and context.get("thinking")
        # Granite's switch does nothing beside a system message or tools.
        if (
            asked
            and context["add_generation_prompt"]
            and text == self.run(context | {"thinking": False})
        ):
            return text + self.dialect.markers.opening
        return text

    def _left_open(self, context: dict[str, Any]) -> str:
        """Cut where the last message's text ends, which a mark shows."""
        *earlier, last = context["messages"]
        marked = [*earlier, last | {"content": f"{last['content']}{_END} "}]
        text = self.run(context | {"messages": marked, "add_generation_prompt": False})
        before, found, after = text.rpartition(_END)
        if not found or "tool_calls" in last:
            raise RequestError(
                "continue_final_message needs a last message whose text the template writes last",
                param="continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()  # as the template trims

    def _probe(self, messages: Messages, **variables: Any) -> str:
        messages, tools = supplement(messages, self._source, None)
        context = {**self._defaults, **variables, "messages": messages}
        try:
            return self.run(context | {"tools": tools})
        except RequestError:  # a template that is only for tools loops over them unasked
            return self.run(context | {"tools": []})


class ChatTemplate:
    """`sources` maps names to templates: "default", and perhaps "tool_use".

    In a model that sees, they write the `placeholder` for a picture.
    """

    def __init__(
        self, sources: Mapping[str, str], special_tokens: Mapping[str, str], placeholder: str = ""
    ) -> None:
        self.placeholder = placeholder
        self.sources = sources
        self.special_tokens = special_tokens
        try:
            self._programs = {s: _Program(s, special_tokens, placeholder) for s in sources.values()}
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from None
        dialects = [dialect for source in sources.values() if (dialect := dialect_of(source))]
        self._warned_of_tools = False
        self.markup = {token for dialect in dialects for token in dialect.markup}
        self.stops = {token for dialect in dialects for token in dialect.stops}

    def __reduce__(self) -> tuple[Any, ...]:
        """A compiled template cannot be pickled."""
        return ChatTemplate, (self.sources, self.special_tokens, self.placeholder)

    def dialect(self, variables: Mapping[str, Any]) -> Dialect:
        return self._program(variables).dialect

    def markers(self, variables: Mapping[str, Any]) -> Markers:
        return self._program(variables).markers(variables)

    def reasons(self, variables: Mapping[str, Any], added: Container[str]) -> bool:
        """Whether the model knows its markers. `added` has its tokenizer's added tokens."""
        closing = self.markers(variables).closing
        unasked = self.dialect(variables).thinks_unasked and closing in added
        return unasked or closing in self.source(variables)

    def turn_marks(self, variables: Mapping[str, Any]) -> tuple[str, str]:
        return self._program(variables).caps.turn_marks

    def variables_for(self, effort: Effort, variables: Mapping[str, Any]) -> dict[str, Any]:
        """What tells this template of a reasoning effort."""
        program = self._program(variables)
        told: dict[str, Any] = {}
        if program.unread.can_think:
            told["enable_thinking"] = effort != "none"
        if program.efforts:
            told["reasoning_effort"] = nearest(effort, program.efforts)
        return told

    def with_readable_tools(
        self, messages: Messages, variables: Mapping[str, Any]
    ) -> tuple[Messages, Mapping[str, Any]]:
        """Where the template teaches no form of call that is known, the system message does."""
        if dialect_of(source := self.source(variables)):
            return messages, variables
        if takes_tools(source) and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning(
                "the chat template has a form of tool call that chairlift does not know, so the "
                "model is asked for <tool_call> tags: `chairlift check` tells if it writes them"
            )
        messages = FALLBACK.spelled_out(developer_as_system(messages))
        tools = checked_tools(variables.get("tools") or [])
        return announce_tools(messages, tools), {**variables, "tools": None}

    @property
    def takes_pairs(self) -> bool:
        source = self.sources.get("default", "").replace("'", '"')
        return '"query"' in source and '"document"' in source

    def render_pair(self, instruction: str, query: str, document: str) -> str:
        roles = {"system": instruction} if instruction else {}
        roles |= {"query": query, "document": document}
        messages = [{"role": role, "content": text} for role, text in roles.items()]
        return self._programs[self.sources["default"]].run(
            {**self.special_tokens, "messages": messages}
        )

    def source(self, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise RequestError("this model has no chat template: send raw text, or supply one")
        return self.sources[name]

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        return self.render_normalised(normalise(conversation), variables)

    def render_normalised(
        self, messages: Messages, variables: Mapping[str, Any], quote: Quote | None = None
    ) -> str:
        """Every text that the caller gave goes through `quote` before the template sees it."""
        program = self._programs[source := self.source(variables)]
        program.unread.check(variables)
        if "developer" not in source:
            messages = developer_as_system(messages)
        messages = [
            _quoted(message, f"messages[{index}]", quote, keep_tags=message["role"] == "assistant")
            for index, message in enumerate(messages)
        ]
        variables = {name: _quoted(value, name, quote) for name, value in variables.items()}
        if switch(variables, "continue_final_message") and variables.get("add_generation_prompt"):
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot be used together",
                param="continue_final_message",
            )
        return program.prompt(messages, variables)

    def _program(self, variables: Mapping[str, Any]) -> _Program:
        return self._programs[self.source(variables)]


def _with_reasoning_inline(message: Message, markers: Markers, knows_empty: bool) -> Message:
    """A model that sees its own call with no reasoning before it loses track of its markers.

    So if the client has sent none, the call gets empty reasoning, where the model knows that.
    """
    text, thought = message["content"], reasoning(message)
    lacking = thought or (knows_empty and "tool_calls" in message)
    if message["role"] != "assistant" or markers.closing in text or not lacking:
        return message
    return message | {"content": markers.written(thought, text)}


def _quoted(value: Any, where: str, quote: Quote | None, keep_tags: bool = False) -> Any:
    def change(text: str) -> str:
        check_unicode(text, where)
        return quote(text, keep_tags) if quote else text

    try:
        return each_text(value, change)
    except RecursionError:
        raise RequestError(f"{where} is nested too deeply") from None


def _about_calls(message: Message) -> bool:
    return "tool_calls" in message or message["role"] == "tool"
