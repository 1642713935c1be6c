from harness.plan.api import plan_layout
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec


def test_tuning_leaves_the_plateau_of_budgets_that_all_break_tpot(test_data):
    keys = {
        "model": "llama3.1-8b",
        "device": "rtx-pro-6000",
        "devices": 8,
        "workload": str(test_data / "traces/mooncake_conversation_head500.jsonl"),
        "ttft_ms": 5000,
        "percentile": 90,
        "min_queries": 1500,
    }
    tuned, *given = (
        plan_layout(Spec(max_num_tokens=budget, **keys), parse_layout("8A")).row.qps
        for budget in (None, 1024, 1280, 8192)
    )
    assert tuned >= 0.98 * max(given)
