"""Short templates and tiny tokenizers with the markers and the traps of four families."""

import json
from typing import NamedTuple

from apis import CHAT, Api
from checkpoints import edited
from scripts import scripted

from chairlift.engine.guides import GuideMaker
from chairlift.inputs.processor import InputProcessor
from chairlift.loading.describing import describe
from chairlift.models.model import load_model

# It refuses a late system message, writes no ids, and reads only `reasoning_content`.
QWEN = """\
{% if tools %}{{ tools | tojson }} Write <tool_call><function=f><parameter=k>.{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>
{%- for k, v in c.function.arguments.items() %}<parameter={{ k }}>
{{ v if v is string else v | tojson }}
</parameter>{% endfor %}</function></tool_call>{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"""

# It knows no tool role, and any text beside results comes after them and ends the turn.
GEMMA = """\
{% macro spell(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ spell(v[k]) }},{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ spell(x) }},{% endfor %}]
{%- else %}{{ v }}{% endif %}{% endmacro %}
{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}
{% for m in messages if m.role != 'tool' %}
{% if not (loop.previtem and loop.previtem.tool_responses) or m.role == 'user' %}<|turn>{{ m.role }}
{% endif %}
{% if m.reasoning %}<|channel>thought {{ m.reasoning }}<channel|>{% endif %}
{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ spell(c.function.arguments) }}<tool_call|>{% endfor %}
{% for r in m.tool_responses %}<|tool_response>{{ r.name }}={{ r.response }};{% endfor %}
{% if m.content or not m.tool_responses %}{{ m.content }}<turn|>{% endif %}
{% endfor %}
{{ '<|turn>model\\n' if not messages[-1].tool_responses }}
{{- '<|channel>thought\\n<channel|>' if not enable_thinking }}
{{- '<|channel>thought\\n' if enable_thinking and messages[-1].tool_responses }}"""
EARLY_GEMMA = GEMMA.replace("m.reasoning", "none")

# It needs descriptions, and takes one system message, one call, and text or thinking beside it.
HARMONY = """\
Effort: {{ reasoning_effort | default('medium') }}.
{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{% for m in messages if m.role != 'system' or m is sameas messages[0] %}
{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
<|start|>assistant<|channel|>commentary to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}{{ '<|message|>' + m.content }}<|end|>{% endif %}
{% endfor %}
<|start|>assistant"""

# It leaves out calls and reasoning, and names none of their markers.
LFM = """\
{% if tools %}List of tools: [{{ tools | map('tojson') | join(', ') }}]{% endif %}
{% for m in messages %}<|im_start|>{{ m.role + ' ' + m.content }}<|im_end|>{% endfor %}
<|im_start|>assistant"""


class Family(NamedTuple):
    template: str
    stops: list[str]  # the config lists none of them
    markers: list[str]


THINK = ["<think>", "</think>"]
FAMILIES = {
    "qwen": Family(QWEN, ["<|im_end|>", "<|endoftext|>"], ["<tool_call>", "</tool_call>", *THINK]),
    "gemma": Family(
        GEMMA,
        ["<turn|>", "<|tool_response>"],
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "harmony": Family(
        HARMONY,
        ["<|return|>", "<|call|>"],
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"],
    ),
    "lfm": Family(LFM, ["<|im_end|>"], ["<|tool_call_start|>", "<|tool_call_end|>", *THINK]),
}
KINDS = ("special", "added", "plain")  # what the markers are to the tokenizer


def checkpoint(tiny, folder, name, kind="special"):
    template, stops, markers = FAMILIES[name]
    (eos,) = json.loads((tiny / "tokenizer.json").read_text())["added_tokens"]
    tokens = enumerate([*stops, *markers * (kind != "plain")], eos["id"] + 1)
    added = [
        eos | {"id": i, "content": text, "special": kind == "special" or text in stops}
        for i, text in tokens
    ]
    edited(tiny, folder, "tokenizer.json", added_tokens=[eos, *added])
    return edited(folder, folder, "tokenizer_config.json", chat_template=template)


class Refused(Exception):
    """The constraint does not allow a token of the script."""


class Player:
    """The chat route with no engine: the test chooses the tokens that a model would."""

    def __init__(self, folder):
        self.model = load_model(folder)
        self.tokenizer = self.model.tokenizer
        described = describe(self.model, 8192)
        self.guides = GuideMaker(described)
        self.api = Api({InputProcessor(described, self.guides.compile): ()})

    def prompt(self, messages, **body):
        (job,) = self.api.open(CHAT, {"messages": messages, **body}).requests
        return self.tokenizer.decode(job.tokens)

    def say(self, text, **body):
        """The reply of a model that writes `text`, and runs out of tokens unless that stops."""
        script = iter(self.tokenizer.encode(text))

        def choose(allowed):
            if (token := next(script, None)) is not None and token not in allowed:
                raise Refused(self.tokenizer.decode([token]))
            return token

        return self.play(choose, **body)

    def play(self, choose, **body):
        """The message and its finish reason, once the stream is seen to say the same."""
        body = {"messages": [{"role": "user", "content": "Hi"}], **body}
        whole, streamed = self.api.open(CHAT, body), self.api.open(CHAT, body | {"stream": True})
        (request,), said = whole.requests, []
        guide = self.guides.guides(request)[0]
        while not request.stop_ids.intersection(said[-1:]):
            (mask,) = guide.masks(request.tokens + said, []) if guide else [b""]
            bits = int.from_bytes(mask, "little") if mask else -1
            if (token := choose([t for t in range(self.tokenizer.size) if bits >> t & 1])) is None:
                break
            said.append(token)
        chunks = streamed.chunks(scripted(streamed.requests[0], self.tokenizer, said))
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        whole.absorb(scripted(request, self.tokenizer, said))
        (choice,) = whole.reply()["choices"]
        message = choice["message"]
        for field in ("content", "reasoning", "reasoning_content"):
            assert "".join(d.get(field, "") for d in deltas) == (message.get(field) or "")
        functions = [call["function"] for call in message.get("tool_calls", ())]
        assert [c["function"] for d in deltas for c in d.get("tool_calls", ())] == functions
        calls = [(f["name"], json.loads(f["arguments"])) for f in functions]
        return Reply(
            message.get("reasoning", ""), message["content"] or "", calls, choice["finish_reason"]
        )


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012
    finish: str = "stop"
