"""Requests and outputs with no engine: a test chooses the tokens that a model would."""

from chairlift.engine.guides import GuideMaker
from chairlift.engine.writer import ChoiceText, RequestWriter
from chairlift.inputs.processor import InputProcessor
from chairlift.loading.describing import describe
from chairlift.messages import EngineOutput, Usage


def inputs_for(model, max_model_len, **settings):
    described = describe(model, max_model_len, **settings)
    return InputProcessor(described, GuideMaker(described).compile)


def scripted(request, tokenizer, tokens, logprob=0.0):
    """The outputs of a model that writes these tokens, and is cut off there unless it stops."""
    writer, outputs = RequestWriter(request, tokenizer), []
    text = ChoiceText(request, tokenizer)
    for count, token in enumerate(tokens, 1):
        text.push(token)
        reason = "length" if count == len(tokens) else None
        if token in request.stop_ids or text.stop_string:
            reason = "stop"
        outputs += filter(None, [writer.write(0, [], [(token, logprob, [])], reason)])
        if reason:
            break
    result = writer.result("length")
    usage = Usage(len(request.tokens), 0, len(result.token_ids), result.choices[0].reasoning_tokens)
    return [*outputs, EngineOutput(request, last=True, result=result, usage=usage)]
