"""A router's request flow in this process, with generators in the place of workers."""

import asyncio

from router.request_flow import serve_request
from router.state import RouterState
from router.workers.handle import WorkerHandle
from tests.deploy.deployments import deployment_of
from tests.splitserve.policy.fleet import assert_empty


class FakeWorker:
    """`generate(request)` is an async generator of chunks."""

    def __init__(self, generate):
        self.generate, self.requests = generate, []

    def call(self, instance_id, request):
        self.requests.append(request)
        return _Call(self.generate(request))


class _Call:
    def __init__(self, chunks):
        self._chunks = chunks

    async def next(self):
        await asyncio.sleep(0)
        return await anext(self._chunks, None)

    def stop(self):
        pass


class FakeDeployment:
    def __init__(self, backend, layout, prefills, decodes, **changes):
        self.state = RouterState(deployment_of(layout, backend=backend, **changes))
        self.prefills = [*map(FakeWorker, prefills)]
        self.decodes = [*map(FakeWorker, decodes)]
        self.chunks = []
        for component, workers in (("prefill", self.prefills), ("backend", self.decodes)):
            handles = {id(each): WorkerHandle(id(each), each, is_usable=True) for each in workers}
            self.state.workers._workers[component] = handles

    @property
    def tokens(self):
        return [token for chunk in self.chunks for token in chunk["token_ids"]]

    async def ask(self, max_tokens, stops=None, **fields):
        body = {
            "token_ids": [1, 2, 3],
            "stop_conditions": {"max_tokens": max_tokens} | (stops or {}),
        }
        self.chunks.clear()
        try:
            await serve_request(self.state, body | fields, self.chunks.append)
        finally:
            assert_empty(self.state.driver.books)
            assert not self.state.in_flight
        return self.tokens
