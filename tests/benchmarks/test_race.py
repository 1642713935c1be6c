from benchmarks import race
from benchmarks.server_peer import rows
from harness.mlperf.verdict import Trial
from splitserve.config.spec import Spec


def raced(monkeypatch, entrants, passes):
    """`passes` takes a URL, a rate and how many trials that URL has had."""
    asked = []

    def trial(url, spec, workload, qps):
        valid = passes(url, qps, asked.count(url))
        asked.append(url)
        outcome = "valid" if valid else "too slow"
        figures = {"qps": qps, "target_qps": qps, "tokens_per_s": 16 * qps, "pressure": 0.9}
        return Trial(valid=valid, outcome=outcome, reason=outcome, **figures)

    monkeypatch.setattr(race, "_trial", trial)
    return race.race(entrants, Spec(precision=0.05), None, least_qps=1), asked


def test_a_peer_is_credited_with_its_better_setting(monkeypatch):
    entrants = {
        "ours": race.Entrant({"planned": "a"}, 10),
        "peer": race.Entrant({"small": "b", "large": "c"}, 10),
    }
    limits = {"a": 12, "b": 8, "c": 15}
    best, asked = raced(monkeypatch, entrants, lambda url, qps, _: qps <= limits[url])
    assert 12 / 1.05 <= best["ours"].trial.qps <= 12
    assert 15 / 1.05 <= best["peer"].trial.qps <= 15 and best["peer"].setting == "large"
    assert asked[:4] == ["a", "b", "a", "c"]


def test_one_slow_moment_does_not_end_a_search(monkeypatch):
    entrants = {"ours": race.Entrant({"planned": "a"}, 10)}
    best, _ = raced(monkeypatch, entrants, lambda _, qps, count: qps <= 20 and count != 1)
    assert best["ours"].trial.qps >= 20 / 1.05


def test_fast_meets_the_best_peer_and_exact_the_best_of_16_bits(monkeypatch):
    limits = {"fast": 20, "exact": 5, "int8": 10, "bf16": 4, "f16": 0}
    entrants = {name: race.Entrant({"set": name}, qps or 2) for name, qps in limits.items()}
    best, _ = raced(monkeypatch, entrants, lambda url, qps, _: qps <= limits[url])
    table = rows(best, {"f16": True, "int8": False, "bf16": True}, limit=100)
    assert [row.peer for row in table[:2]] == ["no valid rate", "160.0 (set)"]
    assert [(row.peer, row.ratio) for row in table[3:]] == [
        ("int8", "2.00x"),
        ("bf16", "1.25x"),
        ("", "80%"),
    ]
