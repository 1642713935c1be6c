"""Call workers as a router would. Dynamo's runtime needs a process of its own, so this is one."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import psutil


def environment_of(cluster):
    """What a process needs in order to join the cluster's discovery."""
    theirs = psutil.Process(cluster.workers()[0].pid).environ()
    return os.environ | {k: v for k, v in theirs.items() if k.startswith(("DYN_", "UCX_"))}


def request_of(prompt, max_tokens, handoff=None):
    body = {
        "token_ids": prompt,
        "stop_conditions": {"max_tokens": max_tokens},
        "sampling_options": {"temperature": 0},
    }
    return body | ({"prefill_result": {"disaggregated_params": handoff}} if handoff else {})


class Direct:
    def __init__(self, process):
        self._process = process

    def call(self, worker, body):
        """Every chunk of the answer. A refusal is a last chunk with `error`."""
        line = json.dumps([worker.role.component, worker.instance_id, body])
        print(line, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def prefill(self, worker, prompt):
        return self.call(worker, request_of(prompt, 1))[0]["disaggregated_params"]

    def decode(self, worker, prompt, max_tokens, handoff):
        chunks = self.call(worker, request_of(prompt, max_tokens, handoff))
        return [token for chunk in chunks for token in chunk["token_ids"]]


@contextlib.contextmanager
def direct(cluster):
    command = [sys.executable, "-P", __file__, cluster.deployment.network.worker_namespace]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=environment_of(cluster) | {"DYN_LOG": "off"}, **pipes
    ) as run:
        try:
            yield Direct(run)
        finally:
            run.kill()


async def _serve(namespace):
    from splitserve.errors import SplitserveError
    from splitserve.runtime.dynamo_adapter import Runtime

    runtime = Runtime()
    while line := await asyncio.to_thread(sys.stdin.readline):
        component, instance_id, body = json.loads(line)
        peers = await runtime.client(f"{namespace}.{component}.generate")
        while instance_id not in peers.ids():
            await asyncio.sleep(0.01)
        call, chunks = peers.call(instance_id, body), []
        try:
            while (chunk := await call.next()) is not None:
                chunks.append(chunk)
        except SplitserveError as error:
            chunks.append({"error": str(error)})
        print(json.dumps(chunks), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
