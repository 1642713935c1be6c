import copy
import threading
from types import SimpleNamespace

from harness.autoscale import controller
from harness.autoscale.policy import Reading, Totals
from harness.autoscale.settings import Counts
from splitserve.errors import RunFailed


def test_faults_and_other_routers_totals_change_nothing_and_each_decision_is_logged(
    capacity, monkeypatch
):
    def reading(count, routers):
        totals = Totals(count, 2000 * count, 0, count, 20 * count)
        return Reading(totals, 0, 0, 1.0, Counts(0, 1), Counts(0, 1)), routers

    silence = RunFailed("no answer")
    # A second router brings its old totals, and only the last reading is of more traffic.
    script = [reading(0, "a"), reading(50, "a"), silence, silence, reading(200, "a")]
    script += [reading(90_000, "ab"), reading(90_050, "ab"), reading(91_000, "ab")]
    left, asked, said = copy.copy(script), [], []

    def read():
        if isinstance(answer := left.pop(0), RunFailed):
            raise answer
        return answer

    stop = threading.Event()
    monkeypatch.setattr(stop, "wait", lambda timeout_s: not left)
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: -10 * len(left)))
    fleet = SimpleNamespace(read=read, scale=lambda counts: asked.append((len(left), counts)))
    controller.follow(capacity, fleet, said.append, stop)
    [(num_left, counts)] = asked
    assert num_left == 0 and 3 <= sum(counts) <= 5
    assert said[:2] == ["no answer; the workers stay as they are", "following the traffic again"]
    assert said[2].startswith(f"1A to {capacity.settings.layout(counts)}: 95 requests/s")
