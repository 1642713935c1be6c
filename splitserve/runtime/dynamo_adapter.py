"""The one adapter to Dynamo's runtime: endpoints, calls to them, models and the HTTP frontend."""

import asyncio
import contextlib
import functools
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Protocol, TypeVar

import msgspec
from dynamo import _core as dynamo
from dynamo.llm import exceptions

from splitserve.config.deployment import Deployment, Network
from splitserve.config.layout import Role
from splitserve.errors import BadInput, CannotMove, Overloaded, RunFailed, Unavailable
from splitserve.parsers import parsers_of
from splitserve.runtime.ports import send_without_delay
from splitserve.runtime.stock_router import start_frontend_routing

T = TypeVar("T")
Body = dict[str, Any]
Send = Callable[[Body], None]
# A handler sends its chunks, and is cancelled when its caller goes away.
Handler = Callable[[Body, Send], Coroutine[Any, Any, None]]

_MIGRATION_LIMIT = 3
_INVALID = ("InvalidArgument", "InvalidRequest")
_log = logging.getLogger(__name__)


class Unreachable(Unavailable):
    """The instance did not take the request, so nothing came of it."""


class _HttpError(msgspec.Struct):
    message: str


class Call(Protocol):
    """A stream of chunks from one instance."""

    async def next(self) -> Body | None:
        """The next chunk, or None at the end. The first use sends the request."""

    def stop(self) -> None:
        """Tell the instance to stop."""


class _DynamoCall:
    def __init__(self, client: Any, instance_id: int, body: Body) -> None:
        self._opening = (client, instance_id, body)
        self._context = dynamo.Context()
        self._stream: Any = None

    async def next(self) -> Body | None:
        try:
            if self._stream is None:
                client, instance_id, body = self._opening
                self._stream = await client.direct(
                    body, instance_id, annotated=False, context=self._context
                )
            chunk: Body = await anext(self._stream)
        except StopAsyncIteration:
            return None
        except Exception as error:  # the bindings raise ValueError and bare Exception alike
            raise _from_dynamo(error, is_opening=self._stream is None) from error
        return chunk

    def stop(self) -> None:
        self._context.stop_generating()


class EndpointClient:
    """The instances that serve one endpoint."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def ids(self) -> list[int]:
        return list(self._client.instance_ids())

    def call(self, instance_id: int, body: Body) -> Call:
        return _DynamoCall(self._client, instance_id, body)

    async def ask(self, instance_id: int, message: object, kind: type[T], timeout_s: float) -> T:
        """One message out, and one answer back."""
        call = self.call(instance_id, msgspec.to_builtins(message))
        try:
            async with asyncio.timeout(timeout_s):
                answer = await call.next()
        except TimeoutError:
            call.stop()
            raise Unavailable(f"no answer within {timeout_s:g} s") from None
        if answer is None:
            raise Unavailable("no answer")
        return msgspec.convert(answer, kind)


class Endpoint:
    """An endpoint that this process serves."""

    def __init__(self, endpoint: Any, handler: Handler) -> None:
        self._endpoint = endpoint
        self._handler = handler
        self.serving: asyncio.Future[None] = asyncio.ensure_future(
            endpoint.serve_endpoint(self._generate, graceful_shutdown=False)
        )

    @property
    def instance_id(self) -> int:
        return int(self._endpoint.connection_id())

    async def client(self) -> EndpointClient:
        return EndpointClient(await self._endpoint.client())

    async def announce(self, deployment: Deployment, role: Role | None) -> None:
        """Offer the model: as a worker of this role, or with None as our router."""
        config = dynamo.ModelRuntimeConfig()
        config.context_length = deployment.max_seq_len
        if role is None:
            parsers = parsers_of(deployment)
            config.tool_call_parser, config.reasoning_parser = parsers.tool_call, parsers.reasoning
        else:  # our router refuses by itself, with a better message
            engine = deployment.group(role).engine  # the stock router's thresholds are shares of it
            config.total_kv_blocks, config.max_num_seqs = engine.num_blocks, engine.max_batch_size
            config.max_num_batched_tokens = engine.max_num_tokens
            budget = {"reject_prompt_overflow": True, "reject_total_overflow": True}
            config.set_engine_specific(
                "token_budget", json.dumps({"combined_limit": deployment.max_seq_len, **budget})
            )
            if role is Role.AGGREGATED and deployment.layout.prefill:
                role = Role.DECODE  # to Dynamo, a hybrid's workers are decode workers
        kinds, generates = dynamo.WorkerType, dynamo.ModelType.Chat | dynamo.ModelType.Completions
        model_type, worker_type, needs = {
            Role.PREFILL: (dynamo.ModelType.Prefill, kinds.Prefill, [[kinds.Decode]]),
            Role.DECODE: (generates, kinds.Decode, [[kinds.Prefill]]),
            Role.AGGREGATED: (generates, kinds.Aggregated, None),
        }[role or Role.AGGREGATED]
        await dynamo.register_model(
            dynamo.ModelInput.Tokens,
            model_type,
            self._endpoint,
            deployment.checkpoint,
            deployment.model,
            worker_type=worker_type,
            needs=needs,
            kv_cache_block_size=deployment.groups[-1].engine.block_size,
            runtime_config=config,
            ignore_weights=True,
        )
        send_without_delay()

    async def withdraw(self) -> None:
        """Leave discovery. Requests under way, and any that are about to arrive, still run."""
        await self._endpoint.unregister_endpoint_instance()

    # Dynamo finds the last two parameters by name. With a sender, chunks bypass this generator.
    async def _generate(
        self, request: Body, context: Any, response_sender: Any = None
    ) -> AsyncIterator[Body]:
        chunks: asyncio.Queue[Body | None] | None = None if response_sender else asyncio.Queue()

        def send(chunk: Body) -> None:
            try:
                chunks.put_nowait(chunk) if chunks else response_sender.send(chunk)
            except RuntimeError:  # the caller has gone
                task.cancel()

        request["request_id"] = context.id()
        task = asyncio.create_task(self._handler(request, send))
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: task.cancel())
        try:
            if chunks:
                task.add_done_callback(lambda _: chunks.put_nowait(None))
                while (chunk := await chunks.get()) is not None:
                    yield chunk
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
        except (BadInput, Overloaded, CannotMove) as error:
            raise exceptions.InvalidArgument(str(error)) from None
        except (Unavailable, RunFailed) as error:
            _log.warning("request failed: %s", error)
            raise exceptions.HttpError(503, str(error)) from None
        except Exception:
            _log.exception("a handler failed")
            raise
        finally:
            task.cancel()
            stopped.cancel()


class Runtime:
    """This process's connection to Dynamo, set up by the environment."""

    def __init__(self, network: Network | None = None) -> None:
        self._runtime = dynamo.DistributedRuntime(
            asyncio.get_running_loop(),
            os.environ["DYN_DISCOVERY_BACKEND"],
            os.environ["DYN_REQUEST_PLANE"],
        )
        # Over NATS, naming an endpoint waits for Dynamo's threads while it holds the interpreter
        # lock. That deadlocks once they have work that needs the lock, so all are named first.
        self._endpoint = functools.cache(self._runtime.endpoint)
        for path in _paths(network) if network else ():
            self._endpoint(path)

    def serve(self, path: str, handler: Handler) -> Endpoint:
        """`path` is namespace.component.endpoint."""
        return Endpoint(self._endpoint(path), handler)

    async def client(self, path: str) -> EndpointClient:
        return EndpointClient(await self._endpoint(path).client())

    def endpoint(self, path: str) -> Any:
        """Dynamo's own object, for its classes that follow or publish KV events."""
        return self._endpoint(path)

    async def serve_http(self, deployment: Deployment, port: int, pem_path: str | None) -> None:
        """Run the OpenAI frontend on loopback, for ever.

        With a certificate and key in `pem_path`, it answers only a client that has the same.
        """
        stock = deployment.router == "dynamo"
        network = deployment.network
        arguments = dynamo.EntrypointArgs(
            dynamo.EngineType.Dynamic,
            http_host="127.0.0.1",
            http_port=port,
            tls_cert_path=pem_path,
            tls_key_path=pem_path,
            tls_client_ca_cert_path=pem_path,
            # Unscoped, the frontend would find the workers too, and go around our router.
            namespace=network.worker_namespace if stock else network.router_namespace,
            router_config=start_frontend_routing(deployment),
            migration_limit=0 if deployment.benchmark else _MIGRATION_LIMIT,
        )
        engine = await dynamo.make_engine(self._runtime, arguments)
        await dynamo.run_input(self._runtime, "http", engine)

    def shutdown(self) -> None:
        self._runtime.shutdown()


def _paths(network: Network) -> list[str]:
    """Every endpoint that one of our processes serves or calls."""
    pool, front = network.worker_namespace, network.router_namespace
    served = {
        f"{pool}.prefill": ("generate", "status", "renew", "release"),
        f"{pool}.backend": ("generate", "status"),
        f"{front}.router": ("generate", "metrics", "queue"),
    }
    return [f"{component}.{name}" for component, names in served.items() for name in names]


def _from_dynamo(error: Exception, *, is_opening: bool) -> Exception:
    """The bindings put an error's kind before its text, as in "Unavailable: why"."""
    kind, _, message = str(error).partition(": ")
    if isinstance(error, exceptions.InvalidArgument) or kind.endswith(_INVALID):
        with contextlib.suppress(msgspec.MsgspecError):  # an HTTP 400 that a worker raised
            message = msgspec.json.decode(message, type=_HttpError).message
        return BadInput(message if kind.endswith(_INVALID) else str(error))
    return (Unreachable if is_opening and kind == "Unavailable" else Unavailable)(str(error))
