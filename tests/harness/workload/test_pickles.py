import os
import pickle
from pathlib import Path

import pandas as pd
import pytest

from splitserve.errors import BadInput
from tests.harness.workload.official_shape import openorca_frame

OLD_PICKLES = Path(__file__).with_name("pickles")


def assert_is_the_frame(workload):
    prompts = [prompt.tolist() for prompt in workload.prompts]
    assert prompts == [[1, 100, 100], [1, 101, 101, 101, 101], [1, 102, 102, 102]]
    assert workload.references == ["Réponse 0.", "Réponse 1.", "Réponse 2."]
    assert not workload.ignore_eos


@pytest.mark.parametrize("version", ["1.2", "1.5", "2.1"])
def test_a_frame_pickled_by_older_pandas_is_read(load, version):
    assert_is_the_frame(load("a.pkl", (OLD_PICKLES / f"pandas-{version}.pkl").read_bytes()))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("name", ["orca.pkl", "orca.pkl.gz", "no-extension"])
def test_token_ids_and_references_are_read_in_any_protocol(load, name, protocol):
    assert_is_the_frame(
        load(name, lambda path: openorca_frame().to_pickle(path, protocol=protocol))
    )


def test_a_sampled_frame_keeps_its_own_order(load):
    assert load("a.pkl", openorca_frame().iloc[::-2].to_pickle).prompt_lens.tolist() == [4, 3]


def test_a_pickled_trace_keeps_its_times(load):
    times = pd.to_datetime(["2024-01-01 00:00:00.0", "2024-01-01 00:00:02.5"])
    frame = pd.DataFrame({"timestamp": times, "isl": [10, 20], "osl": [3, 4]})
    workload = load("a.pkl", frame.to_pickle)
    assert (workload.arrivals_s.tolist(), workload.output_lens.tolist()) == ([0, 2.5], [3, 4])


class Runs:
    def __init__(self, function, *args):
        self.reduced = (function, args)

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_opening_a_pickle_runs_nothing(load, tmp_path, protocol):
    trace = str(tmp_path / "ran")
    payloads = [
        Runs(os.mkdir, trace),
        Runs(eval, f"open({trace!r}, 'w')"),
        Runs(pd.to_pickle, [], trace),  # from a package that tables do name
        pd.DataFrame({"prompt": [Runs(pd.to_pickle, [], trace)]}),
    ]
    for payload in payloads:
        content = pickle.dumps(payload, protocol)
        with pytest.raises(BadInput):
            load("a.pkl", content)
        assert not os.path.exists(trace)
        pickle.loads(content)  # the payload is live
        os.rename(trace, f"{trace}-{id(payload)}")
