"""The fields and types of Ollama's replies, which samples/ollama.json has from Ollama itself.

To record them again, start `ollama serve` with a chat model and an embedder, and run:

    python tests/ollama_shapes.py URL CHAT_MODEL EMBEDDER > tests/samples/ollama.json
"""

import json
import sys

import httpx

HI = [{"role": "user", "content": "Count from one to twenty."}]
SHORT = {"options": {"num_predict": 3, "temperature": 0}}
WHOLE = SHORT | {"stream": False}


def requests(chat, embedder):
    return {
        "version": ("/api/version", None),
        "load": ("/api/generate", {"model": chat}),
        "load by chat": ("/api/chat", {"model": chat, "messages": []}),
        "ps": ("/api/ps", None),
        "tags": ("/api/tags", None),
        "chat": ("/api/chat", {"model": chat, "messages": HI, **WHOLE}),
        "chat stream": ("/api/chat", {"model": chat, "messages": HI, **SHORT}),
        "logprobs": (
            "/api/chat",
            {"model": chat, "messages": HI, "logprobs": True, "top_logprobs": 2, **WHOLE},
        ),
        "generate": ("/api/generate", {"model": chat, "prompt": "1 2", "raw": True, **WHOLE}),
        "generate stream": ("/api/generate", {"model": chat, "prompt": "1", "raw": True, **SHORT}),
        "embed": ("/api/embed", {"model": embedder, "input": ["a", "b"]}),
        "embed nothing": ("/api/embed", {"model": embedder, "input": []}),
        "embeddings": ("/api/embeddings", {"model": embedder, "prompt": "a"}),
        "unknown model": ("/api/chat", {"model": "nowhere", "messages": HI}),
        "cannot think": ("/api/chat", {"model": chat, "messages": HI, "think": True}),
        "bad keep_alive": ("/api/chat", {"model": chat, "messages": HI, "keep_alive": "long"}),
        "unload": ("/api/generate", {"model": chat, "keep_alive": 0}),
    }


def shape(value, name=None):
    if isinstance(value, dict):
        return {key: shape(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [shape(item) for item in value[:1]]
    if name in ("done", "done_reason", "role"):
        return value
    return "number" if type(value) in (int, float) else type(value).__name__


def shapes(http, chat, embedder):
    """Of each reply: its status, its content type, and its first line and its last."""
    found = {}
    for name, (path, body) in requests(chat, embedder).items():
        reply = http.get(path) if body is None else http.post(path, json=body)
        lines = [json.loads(line) for line in reply.text.splitlines()]
        found[name] = {
            "status": reply.status_code,
            "type": reply.headers["content-type"].partition(";")[0],
            "lines": [shape(line) for line in lines[:1] + lines[1:][-1:]],
        }
    return found


if __name__ == "__main__":
    url, *models = sys.argv[1:]
    recorded = shapes(httpx.Client(base_url=url, timeout=120, trust_env=False), *models)
    print(
        "{\n"
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in recorded.items())
        + "\n}"
    )
