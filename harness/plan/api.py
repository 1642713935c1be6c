"""What the rest of the harness asks of the planner."""

import os

from harness.models import config_of
from splitserve.deployment import EngineSettings, WorkerGroup
from splitserve.layout import Layout, Role, parse_layout
from splitserve.spec import Spec


def device_count(spec: Spec) -> int:
    if spec.devices:
        return spec.devices
    if spec.device == "cpu":
        return len(os.sched_getaffinity(0))
    return max((parse_layout(text).num_devices for text in spec.layouts), default=8)


def groups_for(spec: Spec, layout: Layout, workload: object | None) -> tuple[WorkerGroup, ...]:
    config = config_of(spec)
    block_size = spec.block_size or 16
    max_seq_len = spec.max_seq_len or min(config.max_position_embeddings, 8192)
    num_blocks = min(2**30 // (4 * config.kv_values_per_token), 32 * max_seq_len) // block_size
    groups = []
    for pool in layout.pools:
        table = spec.prefill if pool.role is Role.PREFILL else spec.decode
        blocks = table.kv_blocks or spec.kv_blocks or num_blocks
        engine = EngineSettings(
            max_batch_size=table.max_batch_size or spec.max_batch_size or 32,
            max_num_tokens=table.max_num_tokens or spec.max_num_tokens or 256,
            max_seq_len=min(max_seq_len, blocks * block_size),
            block_size=block_size,
            num_blocks=blocks,
            stream_interval=spec.stream_interval or 1,
        )
        groups.append(WorkerGroup(pool=pool, engine=engine))
    return tuple(groups)
