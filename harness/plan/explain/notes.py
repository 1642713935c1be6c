"""What a reader should know about how a plan was made."""

from harness.plan.costs.calibration import calibration_notes
from harness.plan.costs.fitted import acceptance_of
from harness.plan.costs.machines import Machine
from harness.plan.search.rate import Rate
from harness.plan.search.runs import Run, Runs
from harness.plan.search.streaming import MOST_CHUNKS_PER_S
from harness.results import LayoutResult
from harness.workload.workload import Workload
from splitserve.config.layout import Layout
from splitserve.config.spec import Spec

_UNSUSTAINED = 1.1
_MANY_EARLY_TURNS = 0.25


def assumption_notes(spec: Spec, machine: Machine, workload: Workload) -> list[str]:
    notes = [*workload.notes, *machine.notes(), *calibration_notes(spec)]
    if spec.speculation and not spec.acceptance:
        notes.append(
            f"Each further draft is taken to be kept {acceptance_of(spec):.0%} of the time. That "
            "depends on the text: give your own with --acceptance."
        )
    if spec.router == "dynamo":
        notes.append("The plan assumes splitserve's routing; Dynamo's stock router may do worse.")
    if spec.oversubscribe and spec.device != "cpu":
        notes.append("Workers that share a GPU are predicted as if each had its own.")
    if spec.replicas > 1:
        notes.append(f"Every figure is of one of the {spec.replicas} replicas.")
    return notes


def streaming_notes(spec: Spec, best: LayoutResult) -> list[str]:
    interval = best.groups[-1].engine.stream_interval if best.groups else 1
    if spec.stream_interval or interval == 1:
        return []
    how = f"After the first token, {best.layout} streams {interval} tokens a chunk."
    if spec.device == "cpu":
        return [f"{how} Relaying each token (--stream-interval 1) would slow the workers' cores."]
    chunks_per_s = best.tokens_per_s * spec.replicas / interval
    if chunks_per_s > MOST_CHUNKS_PER_S:
        why = f"That is still {chunks_per_s:,.0f} chunks/s, so run several routers."
    else:
        why = f"One router then relays at most {MOST_CHUNKS_PER_S:,} chunks/s."
    return [f"{how} {why} --stream-interval 1 streams token by token, and needs more routers."]


def search_notes(rows: list[LayoutResult], num_layouts: int) -> list[str]:
    notes, tuned, num_listed = [], [row.layout for row in rows if row.tuned], len(rows)
    if len(tuned) < num_listed and not rows[0].concurrency:
        notes.append(
            f"Tuned, and simulated at full length: {', '.join(tuned)}. Other rows have first-guess "
            "settings and short runs; name a layout with --layout to tune it too."
        )
    if num_listed < num_layouts:
        notes.append(
            f"Of {num_layouts:,} layouts, {num_layouts - num_listed:,} were ruled out and are not "
            "listed."
        )
    return notes


def early_turn_notes(runs: Runs, best: Run) -> list[str]:
    """A workload has its own number of open conversations, however fast it is replayed."""
    if best.outcome.cached_lens is None or runs.is_offline:
        return []
    in_flight = best.qps * float(best.outcome.latency_ms.mean()) / 1000
    if (share := runs.reuse.early_turn_share(in_flight)) < _MANY_EARLY_TURNS:
        return []
    return [
        f"With {in_flight:,.0f} requests in flight, about {share:.0%} of later turns come before "
        "the last answer has ended. Real users would be more, and need more KV: plan with more "
        "open conversations, such as --workload chat:users=N."
    ]


def run_length_notes(runs: Runs, layout: Layout, best: Rate) -> list[str]:
    notes = []
    if best.qps and best.run.is_cut:
        notes.append(
            f"Runs were cut to {len(best.run.queries.arrivals_ms):,} queries, "
            f"of the {best.run.full_length:,} that the rules demand."
        )
    sustained = runs.sustained_qps(best.groups, best.run)
    if best.qps > _UNSUSTAINED * sustained:
        notes.append(
            f"The run ends before its queue has grown: {layout} can keep up only about "
            f"{sustained:.3g} queries/s. Raise --min-duration-s to see that."
        )
    return notes
