from benchmarks import peer_tuning
from benchmarks.peer_processes import Peer
from splitserve.config.spec import Spec


def test_a_second_run_repeats_the_choices_of_one_during_which_the_machine_sped_up(
    tmp_path, monkeypatch
):
    slowness = [1.0]

    def started(stack, peer, settings):
        slowness[0] *= 0.5
        return [setting.chosen for setting in settings]

    def query_ms(chosen, spec, workload):
        return slowness[0] * (10 - (chosen["weights"] == "q8_0") - (chosen["KV"] == "by slot"))

    monkeypatch.setattr(peer_tuning, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(peer_tuning, "_started", started)
    monkeypatch.setattr(peer_tuning, "_query_ms", query_ms)
    peer = Peer("peer", {"weights": ("f16", "q8_0"), "KV": ("unified", "by slot")}, list)
    expected = [{"weights": "q8_0", "KV": "by slot"}, {"weights": "f16", "KV": "by slot"}]
    assert peer_tuning.best_choices(peer, Spec(), None) == expected
    monkeypatch.delattr(peer_tuning, "_started")
    assert peer_tuning.best_choices(peer, Spec(), None) == expected
