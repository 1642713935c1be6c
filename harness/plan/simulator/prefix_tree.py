"""`splitserve.engine.blocks`'s prefix cache, at a cost that does not grow with a prompt's length.

A pool's published blocks are a radix tree. A node is a run of blocks of one segment that have the
same holders, and a request holds a node with all those above it. A node that nobody holds is
cached: it lies in a ring through the tree's root, in the order in which nodes were given back.

`heads[segment]` lists the segment's nodes in every pool, so one walk up a query's segments finds
all that any worker has of it. Positions and counts are in blocks.
"""

from harness.plan.simulator.compiling import compiled
from harness.plan.simulator.state import NONE, Array, Cache, Record


@compiled
def match(cache: Cache, pool: Record, query: int, limit: int) -> tuple[int, int]:
    """How many of the query's first `limit` blocks are published, and how many are only cached."""
    nodes, node = cache.nodes, _deepest(cache, pool, query, limit)
    count = start = min(nodes[node].end, limit) // pool.hit_blocks * pool.hit_blocks
    while node != pool.root and not nodes[node].num_holders:
        start, node = nodes[node].start, nodes[node].parent
    return count, max(count - start, 0)


@compiled
def on_host(cache: Cache, rank: Record, query: int, limit: int) -> int:
    """How many of the query's first `limit` blocks are in the rank's tier of host memory."""
    if not rank.host_blocks:
        return 0
    end = cache.nodes[_deepest(cache, cache.pools[rank.host], query, limit)].end
    count: int = min(end, limit) // rank.hit_blocks * rank.hit_blocks
    return count


@compiled
def offload(cache: Cache, rank: Record, query: int, count: int) -> None:
    """Copy the query's first `count` blocks to the rank's host memory, as its most recent."""
    host, count = cache.pools[rank.host], min(count, rank.host_blocks)
    give_back(cache, host, publish(cache, host, query, host.root, count), count)
    evict(cache, host, rank.host_blocks)


@compiled
def hold(cache: Cache, pool: Record, query: int, held: int, limit: int) -> int:
    """Hold what is published of the first `limit` blocks, below the node `held`. Return its end."""
    nodes, last = cache.nodes, _deepest(cache, pool, query, limit)
    if nodes[last].end > limit:
        last = _split(cache, last, limit)
    node = last
    while node != held:
        if not nodes[node].num_holders:
            _unlink(nodes, node)
            pool.num_cached -= nodes[node].end - nodes[node].start
            pool.free_blocks -= nodes[node].end - nodes[node].start
        nodes[node].num_holders += 1
        node = nodes[node].parent
    return last


@compiled
def publish(cache: Cache, pool: Record, query: int, held: int, count: int) -> int:
    """Share the request's first `count` blocks, and return the node that it then holds."""
    nodes = cache.nodes
    if count <= nodes[held].end:
        return held
    last = twins = hold(cache, pool, query, held, count)
    num_published, child, segment = nodes[twins].end, NONE, query
    pool.free_blocks += num_published - nodes[held].end  # its own copies of them become empty
    while count > num_published:
        start = max(cache.segments[segment].start // pool.block_size, num_published)
        if start < count:
            if nodes[twins].segment == segment and nodes[twins].num_holders == 1:
                nodes[twins].end = count
                break
            node = _new_node(cache, pool.root, segment, twins, start, count)
            if child == NONE:
                last = node
            else:
                nodes[child].parent = node
            child, count = node, start
        segment = cache.segments[segment].parent
    return last


@compiled
def give_back(cache: Cache, pool: Record, held: int, num_blocks: int) -> None:
    """All `num_blocks` of a request, whose published ones end with the node `held`."""
    nodes, node = cache.nodes, held
    pool.free_blocks += num_blocks - nodes[held].end
    while node != pool.root:
        nodes[node].num_holders -= 1
        if not nodes[node].num_holders:
            _link(nodes, node, nodes[pool.root].older)
            pool.num_cached += nodes[node].end - nodes[node].start
            pool.free_blocks += nodes[node].end - nodes[node].start
        node = nodes[node].parent


@compiled
def evict(cache: Cache, pool: Record, num_kept: int) -> None:
    """Leave at most so many blocks cached."""
    nodes = cache.nodes
    while pool.num_cached > num_kept:
        node = nodes[pool.root].newer
        count = min(pool.num_cached - num_kept, nodes[node].end - nodes[node].start)
        nodes[node].end -= count
        pool.num_cached -= count
        if nodes[node].end == nodes[node].start:
            _unlink(nodes, node)
            _delete_node(cache, node)


@compiled
def tokens_by_worker(cache: Cache, query: int, prompt: int, cached: Array) -> None:
    """Fill `cached` with the prompt's first tokens, short of its last, that each worker has."""
    for index in range(len(cached)):
        cached[index] = 0
    nodes, segment = cache.nodes, query
    while segment != NONE:
        node = cache.heads[segment]
        while node != NONE:
            pool = cache.pools[nodes[node].root]
            num_tokens = nodes[node].end * pool.block_size
            if num_tokens >= prompt:
                num_tokens = prompt - 1 - (prompt - 1) % pool.block_size
            cached[pool.worker] = max(cached[pool.worker], num_tokens)
            node = nodes[node].next
        segment = cache.segments[segment].parent


@compiled
def _deepest(cache: Cache, pool: Record, query: int, limit: int) -> int:
    """The last node that has any of the query's first `limit` blocks, or else the root."""
    nodes, segment = cache.nodes, query
    best: int = pool.root
    while segment != NONE and best == pool.root:
        node = cache.heads[segment]
        while node != NONE:
            if nodes[node].root == pool.root and nodes[best].end <= nodes[node].start < limit:
                best = node
            node = nodes[node].next
        segment = cache.segments[segment].parent
    return best


@compiled
def _split(cache: Cache, lower: int, at: int) -> int:
    """Return a new node for the blocks before `at`. Holders and children keep the old one."""
    old = cache.nodes[lower]
    upper = _new_node(cache, old.root, old.segment, old.parent, old.start, at)
    cache.nodes[upper].num_holders = old.num_holders
    old.start, old.parent = at, upper
    if not old.num_holders:
        _link(cache.nodes, upper, lower)
    return upper


@compiled
def _new_node(cache: Cache, root: int, segment: int, parent: int, start: int, end: int) -> int:
    """With one holder."""
    store = cache.store[0]
    index: int = store.deleted
    if index == NONE:
        index = store.num_used
        assert index < len(cache.nodes), "the caches are too large to simulate"
        store.num_used += 1
    else:
        store.deleted = cache.nodes[index].next
    node = cache.nodes[index]
    node.root, node.segment, node.parent = root, segment, parent
    node.start, node.end, node.num_holders = start, end, 1
    node.next, cache.heads[segment] = cache.heads[segment], index
    return index


@compiled
def _delete_node(cache: Cache, index: int) -> None:
    nodes, store = cache.nodes, cache.store[0]
    before = cache.heads[nodes[index].segment]
    if before == index:
        cache.heads[nodes[index].segment] = nodes[index].next
    else:
        while nodes[before].next != index:
            before = nodes[before].next
        nodes[before].next = nodes[index].next
    nodes[index].next, store.deleted = store.deleted, index


@compiled
def _link(nodes: Array, node: int, older: int) -> None:
    newer = nodes[older].newer
    nodes[node].older, nodes[node].newer = older, newer
    nodes[older].newer = nodes[newer].older = node


@compiled
def _unlink(nodes: Array, node: int) -> None:
    nodes[nodes[node].older].newer = nodes[node].newer
    nodes[nodes[node].newer].older = nodes[node].older
