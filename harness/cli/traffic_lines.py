"""The last minute's traffic in words, for `status`."""

import math

from splitserve.traffic.verdict import Traffic

_OUTCOMES = {
    "refused": "refused",
    "failed": "failed",
    "late_ttft": "over the TTFT bound",
    "late_tpot": "over the TPOT bound",
    "late_both": "over both",
}
_CAUSES = {
    "prefill_workers_missing": "workers missing: only {seen.prefill_workers:g} of "
    "{planned.prefill_workers:g} prefill workers served",
    "decode_workers_missing": "workers missing: only {seen.decode_workers:g} of "
    "{planned.decode_workers:g} generating workers served",
    "more_load": "more load than planned: {seen.qps:,.2f} requests/s against {planned.qps:,.2f}",
    "bursts": "more load than planned in a burst: {seen.peak_qps:,.2f} requests/s against "
    "{planned.qps:,.2f}",
    "more_clients": "more requests at once than planned: {seen.in_flight:,.0f} against "
    "{planned.in_flight:,.0f}",
    "longer_prompts": "longer prompts than planned: {seen.prompt_tokens:,.0f} tokens against "
    "{planned.prompt_tokens:,.0f}",
    "longer_answers": "longer answers than planned: {seen.answer_tokens:,.0f} tokens against "
    "{planned.answer_tokens:,.0f}",
    "fewer_hits": "fewer cache hits than planned: {seen.hit_rate:.0%} against "
    "{planned.hit_rate:.0%}",
    "prefill_slower": "slower workers than planned: prefill steps take "
    "{seen.prefill_slowdown:.2f} times as long",
    "decode_slower": "slower workers than planned: generating steps take "
    "{seen.decode_slowdown:.2f} times as long",
}
_MEANS = {
    "prompt_tokens": ("{:,.0f}", "a prompt of {} tokens"),
    "answer_tokens": ("{:,.0f}", "an answer of {}"),
    "hit_rate": ("{:.0%}", "{} cached"),
}


def traffic_lines(traffic: Traffic) -> list[str]:
    lines = [f"last {traffic.window_s:.0f} s: {_outcomes(traffic)}"]
    bounds = traffic.bounds
    for name, times_ms, bound_ms in (
        ("TTFT", traffic.ttft_ms, bounds and bounds.ttft_ms),
        ("TPOT", traffic.tpot_ms, bounds and bounds.tpot_ms),
    ):
        parts = [", ".join(f"p{key} {time_ms:,g} ms" for key, time_ms in times_ms.items())]
        parts += [f"the bound is p{bounds.percentile:g} {bound_ms:,g} ms"] if bounds else []
        if any(parts):
            lines.append(f"{name}: {'; '.join(filter(None, parts))}")
    qps, planned_qps = traffic.seen.qps or 0, traffic.planned.qps
    beside = f", {qps / planned_qps:.0%} of the planned {planned_qps:,.2f}" if planned_qps else ""
    lines.append(f"load: {qps:,.2f} requests/s{beside}")
    if means := _means(traffic):
        lines.append(f"mean request: {', '.join(means)}")
    return lines + [f"why: {reason}" for reason in _reasons(traffic)]


def _outcomes(traffic: Traffic) -> str:
    if traffic.within_bounds is None:
        return "no request has ended"
    share = math.floor(round(traffic.within_bounds * 1000, 6)) / 10  # 100% only if it is all
    text = f"{share:g}% of {sum(traffic.outcomes.values()):,} requests "
    text += "within the bounds" if traffic.bounds else "answered (there are no bounds)"
    others = [
        f"{n:,} {words}" for name, words in _OUTCOMES.items() if (n := traffic.outcomes[name])
    ]
    return f"{text}; {', '.join(others)}" if others else text


def _means(traffic: Traffic) -> list[str]:
    parts = []
    for name, (number, words) in _MEANS.items():
        seen, planned = getattr(traffic.seen, name), getattr(traffic.planned, name)
        if seen is None or (name == "hit_rate" and not (seen or planned)):
            continue
        beside = "" if planned is None else f" (planned {number.format(planned)})"
        parts.append(words.format(number.format(seen)) + beside)
    return parts


def _reasons(traffic: Traffic) -> list[str]:
    if traffic.causes or not traffic.missed:
        return [
            _CAUSES[cause].format(seen=traffic.seen, planned=traffic.planned)
            for cause in traffic.causes
        ]
    if traffic.planned.qps is None:
        return ["no rate was planned, so the load cannot be compared with one"]
    return [
        "no mean is far from the plan: look for unusually long requests, a frontend or router "
        "that uses a whole core, and errors in the logs"
    ]
