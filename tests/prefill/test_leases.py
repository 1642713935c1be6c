from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from prefill.leases import LeaseTable
from splitserve.runtime.messages import KvLease


def handoff(number):
    return KvLease(lease_id=str(number), prefill_id=1, blocks=(number,), first_token=9)


ACTIONS = st.tuples(
    st.sampled_from(["grant", "claim", "renew", "release", "wait"]),
    st.integers(0, 5),
    st.sampled_from([None, 1, 2]),
)


@given(st.lists(ACTIONS, max_size=80))
def test_blocks_come_back_once_and_never_from_under_a_live_claimant(actions):
    table, now = LeaseTable(lease_s=10), 0.0
    offered, freed, claims = [], [], {}  # a claim is its claimant and when it was last heard
    for action, number, who in actions:
        if action == "grant" and number not in offered:
            offered.append(number)
            freed += [] if table.grant(handoff(number), 0, now) else [number]
        elif action == "claim" and who and table.claim(handoff(number), 0, who, now) is None:
            assert number not in claims and number not in freed
            claims[number] = (who, now)
        elif action == "renew" and who and claims.get(number, (None,))[0] == who:
            table.renew(str(number), who, now)
            claims[number] = (who, now)
        elif action == "release" and (blocks := table.release(str(number), who, now)):
            assert claims.get(number, (who,))[0] == who
            freed += blocks
        elif action == "wait":
            now += number
            for block in chain(*table.sweep(now)):
                assert block not in claims or now - claims[block][1] >= 10
                freed.append(block)
    assert sorted(chain(freed, *table.sweep(now + 10))) == sorted(offered) and not len(table)


def test_a_release_that_overtakes_its_request_still_frees_the_blocks():
    table = LeaseTable(lease_s=10)
    table.release("3", None, now=0)
    assert not table.grant(handoff(3), 0, now=1)
