"""Logs of coding agents whose requests take more than a column's name to find."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Record = dict[str, Any]
Numbered = Iterable[tuple[int, Any]]


def is_weka(record: Record) -> bool:
    """A session of callanjfox/kv-cache-tester."""
    requests = _objects(record.get("requests"))
    return bool(requests) and "t" in requests[0] and not {"in", "requests"}.isdisjoint(requests[0])


def weka_requests(trace: Record, place: int) -> Iterator[Record]:
    session = trace.get("id", place)
    threads: list[tuple[Record, Any]] = [(trace, None)]
    for thread, agent in threads:
        requests = _objects(thread.get("requests"))
        # A sub-agent's clock starts with it in some files, and with the session in others.
        start_s = _number(thread.get("t"))
        start_s *= any(_number(each.get("t")) < start_s - 1e-3 for each in requests)
        for request in requests:
            if request.get("requests") is not None:
                threads.append((request, len(threads)))
                continue
            ids = request.get("hash_ids")
            if trace.get("hash_id_scope") == "local" and isinstance(ids, list) and ids:
                ids = [hash(f"{session} {ids[0]}"), *ids[1:]]  # prefixes part at their first block
            yield request | {
                "session_id": session,
                "agent_id": agent,
                "offset_s": start_s + _number(request.get("t")) if start_s else request.get("t"),
                "input_tokens": request.get("in"),
                "output_tokens": request.get("out"),
                "shared_head_tokens": sum(
                    _number(thread.get(part)) for part in ("tool_tokens", "system_tokens")
                ),
                "hash_ids": ids,
            }


def transcript_reader(head: Numbered) -> Callable[[Numbered], Numbered] | None:
    """If a file that starts so is a transcript, what finds the requests among its events."""
    events = _objects([event for _, event in head])
    if any("parentUuid" in event and "sessionId" in event for event in events):
        return _claude_code
    return _codex if any(event.get("type") == "session_meta" for event in events) else None


def _claude_code(lines: Numbered) -> Numbered:
    """An answer has a line for each of its blocks, and the last has its final length.

    The request was sent when the user's message or a tool's result before it was written.
    """
    asked_at: dict[str, Any] = {}
    requests: dict[str, tuple[int, Record]] = {}
    for place, event in lines:
        match event:
            case {"type": "user", "timestamp": time}:
                asked_at[_thread(event)] = time
            case {"type": "assistant", "timestamp": time, "message": {"usage": dict(usage)}}:
                first = {
                    "session_id": event.get("sessionId"),
                    "agent_id": _thread(event) if event.get("isSidechain") else None,
                    "start_time": asked_at.pop(_thread(event), time),
                }
                key = str(event["message"].get("id", place))
                _, request = requests.setdefault(key, (place, first))
                request.update(end_time=time, usage=usage)
    return requests.values()


def _codex(lines: Numbered) -> Numbered:
    """A count of tokens follows each answer, and may be repeated."""
    session = last = None
    for place, event in lines:
        match event:
            case {"type": "session_meta", "payload": {"id": session}}:
                pass
            case {"timestamp": time, "payload": {"info": {"last_token_usage": usage} as info}}:
                if info != last:
                    yield place, {"session_id": session, "timestamp": time, "usage": usage}
                last = info


def _thread(event: Record) -> str:
    return f"{event.get('sessionId')} {event.get('isSidechain') and event.get('agentId', 'side')}"


def _objects(cell: object) -> list[Record]:
    return [each for each in cell if isinstance(each, dict)] if isinstance(cell, list) else []


def _number(cell: Any) -> float:
    """0 if it is none."""
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return 0
