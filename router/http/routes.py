"""The routes that work, and the `/openapi.json` that lists them."""

import msgspec

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
INPUT_TOKENS, TOKENIZE, DETOKENIZE = "/v1/responses/input_tokens", "/tokenize", "/detokenize"
OPENAPI = "/openapi.json"

_OURS = {
    RESPONSES: "Create a response, as in OpenAI's Responses API",
    INPUT_TOKENS: "Count the tokens of a response's input",
    MESSAGES: "Create a message, as in Anthropic's Messages API",
    COUNT_TOKENS: "Count the tokens of a message's input",
    TOKENIZE: "Turn a prompt or messages into token ids",
    DETOKENIZE: "Turn token ids into text",
}
ANSWERED = frozenset({CHAT, COMPLETIONS, RESPONSES, MESSAGES})  # by the model
POSTED = ANSWERED | _OURS.keys()
_READ = ("/health", "/live", "/metrics", "/v1/models")
_OBJECT = {"content": {"application/json": {"schema": {"type": "object"}}}}


def target_of(path: str) -> str:
    """Dynamo takes a slash off a model's name, and that of a folder begins with one."""
    return path.replace("/v1/models/", "/v1/models//", 1)


def openapi(dynamos: bytes) -> bytes:
    """Dynamo's own document also lists images, audio and embeddings, which no worker serves."""
    document = msgspec.json.decode(dynamos)
    paths = {
        path.replace("{*", "{"): methods
        for path, methods in document["paths"].items()
        if path in POSTED or path.startswith(_READ)
    }
    answers = {"200": {"description": "The answer"} | _OBJECT}
    for path, summary in _OURS.items():
        paths[path] = {"post": {"summary": summary, "requestBody": _OBJECT, "responses": answers}}
    return msgspec.json.encode(document | {"paths": paths})
