"""What a reader should know about how a plan was made."""

from harness.plan.loads.load import Load
from harness.plan.loads.run import Run
from harness.results import LayoutResult
from harness.workload.session_draws import LONGEST_PAUSE_S

_UNSUSTAINED = 1.1
_MANY_EARLY_TURNS = 0.25


def search_notes(rows: list[LayoutResult], num_layouts: int) -> list[str]:
    notes, tuned, num_listed = [], [row.layout for row in rows if row.tuned], len(rows)
    if len(tuned) < num_listed:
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


def run_notes(load: Load, best: Run, row: LayoutResult) -> list[str]:
    notes = []
    if load.workload.sessions and best.sessions:
        notes.append(
            f"{row.sessions:,} sessions send {row.qps:.3g} queries/s. Figures are of the steady "
            "state, with warm caches."
        )
        if share := float((load.workload.sessions.pauses_s > LONGEST_PAUSE_S).mean()):
            notes.append(
                f"{share:.1%} of the pauses are over {LONGEST_PAUSE_S:g} s, and count as that "
                "long. Real turns after them are likelier to find their context evicted."
            )
    elif best.is_cut:
        notes.append(
            f"Runs were cut to {len(best.queries):,} queries, "
            f"of the {best.full_length:,} that the rules demand."
        )
    sustained = load.sustained_qps(best.groups, best)
    if best.qps > _UNSUSTAINED * sustained:
        notes.append(
            f"The run ends before its queue has grown: {row.layout} can keep up only about "
            f"{sustained:.3g} queries/s. Raise --min-duration-s to see that."
        )
    if best.outcome.cached_lens is None or row.stages is None:
        return notes
    # A workload has its own number of open conversations, however fast it is replayed.
    in_flight = best.qps * float(best.outcome.latency_ms.mean()) / 1000
    if (share := load.reuse.early_turn_share(in_flight)) >= _MANY_EARLY_TURNS:
        notes.append(
            f"With {in_flight:,.0f} requests in flight, about {share:.0%} of later turns come "
            "before the last answer has ended. Real users would be more, and need more KV: plan "
            "with more open conversations, such as --workload chat:users=N."
        )
    return notes
