import pytest

from harness.autoscale.capacity import Capacity
from harness.autoscale.workers import Limits, autoscaling_for
from harness.plan.progress import Progress
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec


@pytest.fixture(scope="session")
def capacity():
    """Of up to 12 aggregated and prefill workers that start in 40 s. One serves 30 a second."""
    spec = Spec(model="llama3.1-8b", device="h100", workload="1000-3000:10-30", ttft_ms=500)
    limits, layout = Limits(None, 12, 40), parse_layout("1P+1A")
    return Capacity(autoscaling_for(spec, load_workload(spec), layout, limits, Progress()))
