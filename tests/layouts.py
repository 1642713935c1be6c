from hypothesis import strategies as st

from splitserve.config.layout import Layout, Pool, Role


@st.composite
def layouts(draw):
    def pool(*roles):
        role, tp = draw(st.sampled_from(roles)), draw(st.sampled_from([1, 1, 2, 4]))
        return Pool(role, draw(st.integers(1, 6)), tp)

    if draw(st.booleans()):
        return Layout(None, pool(Role.AGGREGATED))
    return Layout(pool(Role.PREFILL), pool(Role.DECODE, Role.AGGREGATED))
