"""What the workers' fork server imports. It has time to spare while the server starts.

Whatever is built here is there in every worker, and so no first request waits for it.
"""

import chairlift.server.preparation  # noqa: F401
from chairlift.protocol.ollama import request as ollama
from chairlift.protocol.schemas import ChatBody, CompletionBody
from chairlift.request import SamplingParams

for _body in (ChatBody, CompletionBody, ollama.ChatBody, ollama.GenerateBody, ollama.Options):
    _body.model_rebuild()
SamplingParams(max_tokens=1, temperature=0.8, top_k=1, top_p=0.9, seed=1, stop=["a"], n=2)
