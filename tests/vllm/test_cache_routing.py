"""Our router finds prefixes from the KV events of real vLLM workers."""

import time

from router.workers.cached_blocks import SENT_PERIOD_S
from tests.deploy.served import MODEL, prose


def ask(served, prompt, salt):
    answer = served.client.completions.create(
        model=MODEL,
        prompt=prompt,
        max_tokens=3,
        temperature=0,
        extra_body={"cache_salt": salt} if salt else {},
    )
    return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens


def test_a_prompt_returns_to_the_worker_that_has_it_under_its_salt(deployment, tokenizer):
    deployment.resplit("2A")
    prompt = prose(tokenizer, 70, start=11)
    # Idle workers take turns, so the prompt lies on one worker plain and on the other salted.
    (text, num_plain), (_, num_salted) = (ask(deployment, prompt, salt) for salt in (None, "a"))
    assert (num_plain, num_salted) == (0, 0)

    # Each time it is the turn of the worker that lacks it, and only the events tell which has it.
    time.sleep(2.5 * SENT_PERIOD_S)
    assert [ask(deployment, prompt, salt) for salt in ("a", None)] == [(text, 64)] * 2
    deployment.assert_nothing_is_held()
