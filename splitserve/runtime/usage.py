"""How many of a prompt's tokens came from the cache, on the way from a worker to `usage`."""

from splitserve.runtime.dynamo_adapter import Body, Send
from splitserve.runtime.requests import Request, token_view


def cached_tokens_in(chunk: Body) -> int | None:
    """Our workers say it with the first token, and NVIDIA's in the usage of their last chunk."""
    if "completion_usage" in chunk:
        return _cached_tokens_of(chunk["completion_usage"])
    return chunk.get("cached_tokens")


def completion_usage(num_prompt_tokens: int, num_cached: int) -> Body:
    """Dynamo's frontend takes this from any chunk, and counts the answer's tokens itself."""
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": 0,
        "total_tokens": num_prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": num_cached},
    }


def with_usage(request: Request, send: Send) -> Send:
    """For a worker that Dynamo's stock router calls. That passes prefill's count on to decode."""
    is_first = True

    def send_with_usage(chunk: Body) -> None:
        nonlocal is_first
        if is_first:
            is_first = False
            num_cached = cached_tokens_in(chunk) or _cached_tokens_of(request.prefill_result) or 0
            num_prompt_tokens = len(token_view(request.token_ids))
            chunk["completion_usage"] = completion_usage(num_prompt_tokens, num_cached)
        send(chunk)

    return send_with_usage


def _cached_tokens_of(usage: Body | None) -> int | None:
    return ((usage or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
