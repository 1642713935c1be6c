"""Real vLLM's prefix cache behind our router: `usage`, salts and the hand-off."""

from tests.deploy.served import MODEL, prose
from tests.serving.test_prefix_cache import SALTS_AND_HITS

BLOCK = 32


def ask(served, prompt, **fields):
    """The text, the cached tokens in `usage`, and the tokens that decode fetched."""
    before = served.counters("decode")
    answer = served.client.completions.create(
        model=MODEL, prompt=prompt, max_tokens=4, temperature=0, extra_body=fields
    )
    assert answer.usage.prompt_tokens == len(prompt)
    served.assert_nothing_is_held()
    num_fetched = (served.counters("decode") - before)["external_kv_transfer"]
    return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens, num_fetched


def test_two_salts_never_hit_each_others_blocks_in_either_pool(split, tokenizer):
    prompt, texts = [7, *prose(tokenizer, 3 * BLOCK + 4)], set()
    for fields, is_hit in SALTS_AND_HITS:
        text, num_cached, num_fetched = ask(split, prompt, **fields)
        assert num_cached == 3 * BLOCK * is_hit, fields
        assert num_fetched == len(prompt) - num_cached, fields
        texts.add(text)
    assert len(texts) == 1


def test_status_has_no_count_of_cached_blocks(split):
    assert [worker.blocks_cached for worker in split.workers()] == [None, None]
