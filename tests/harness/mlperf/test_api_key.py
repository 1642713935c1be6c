"""Each command that measures works with a key set in either way, and sends the first."""

from pathlib import Path

import pytest

from harness.mlperf.api_key import KEY_VARIABLES
from tests.harness.mlperf.command import splitserve
from tests.harness.mlperf.mock_server import serving

KEY = "sesame-1234"
QUICK = ("--percentile", 50, "--ttft-ms", 20_000, "--tpot-ms", 5_000, "--min-queries", 8)


@pytest.fixture(params=["SPLITSERVE_API_KEY", "SPLITSERVE_API_KEY_FILE"])
def with_key(request, monkeypatch, tmp_path):
    """The file is named as users name it: from the working directory."""
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    Path("keys.txt").write_text(f"# tenants\n{KEY}\nsecond-key\n")
    monkeypatch.setenv("OPENAI_API_KEY", "not-this-one")
    monkeypatch.setenv(request.param, "keys.txt" if request.param.endswith("FILE") else KEY)
    yield
    stored = (each for each in tmp_path.glob("*/**/*") if each.is_file())
    assert not any(KEY.encode() in each.read_bytes() for each in stored)


def test_bench_and_accuracy_send_the_key(with_key, tiny_model):
    with serving(api_key=KEY) as mock:
        words = ("--url", mock.url, "--model", tiny_model, "--workload", "sample")
        words += ("--max-output-tokens", 4)
        assert splitserve("bench", *words, *QUICK, "--qps", 200, "--out", "run").code == 0
        assert splitserve("accuracy", *words, "--out", "scores").code == 0


@pytest.mark.parametrize("with_key", ["SPLITSERVE_API_KEY_FILE"], indirect=True)
def test_a_sweep_measures_its_own_endpoint_which_checks_the_key(with_key):
    """The stream interval is longer than an answer, which must not be taken for a buffer."""
    words = ("--model", "llama3.1-8b", "--device", "l40s", "--backend", "emulated", *QUICK)
    words += ("--layout", "1P+1D", "--workload", "200:21", "--stream-interval", 50)
    outcome = splitserve("sweep", *words, "--concurrency", 1, "--out", "sweep", "--json")
    assert outcome.code == 0 and outcome.document["layouts"][0]["valid"]
    assert "one piece" not in outcome.out and "several tokens" not in outcome.out
