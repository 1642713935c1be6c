"""On one machine, all of a process's calls to an endpoint of our workers share a Unix socket.

Dynamo opens a connection for each call and wakes Python from another thread for each chunk. Here a
call is a number, and the chunks of one step cross in one message.
"""

import asyncio
import itertools
import logging
import os
import socket
import struct
from collections import deque
from typing import Any, cast

import msgspec

from splitserve.errors import BadInput, RunFailed, Unavailable
from splitserve.runtime.dynamo_adapter import (
    Body,
    Call,
    Endpoint,
    EndpointClient,
    Handler,
    Runtime,
    Unreachable,
)
from splitserve.runtime.dynamo_settings import is_loopback

# Set to 0, our workers are called through Dynamo, as NVIDIA's always are.
SWITCH = "SPLITSERVE_MULTIPLEX"

# From the caller, a body opens a call and None stops it. To the caller, a body is a chunk, None is
# the end, and a pair is an error: whether the request was at fault, and why.
_Item = Body | tuple[bool, str] | None

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[tuple[int, _Item]]).decode
_log = logging.getLogger(__name__)


class _Connection(asyncio.Protocol):
    """What is sent together leaves as one message."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unsent: list[tuple[int, _Item]] = []
        self._unread = bytearray()

    def receive(self, number: int, item: _Item) -> None:
        raise NotImplementedError

    def send(self, number: int, item: _Item) -> None:
        if not self._unsent:
            # A turn later, so that a call's end goes with its last chunk.
            self._loop.call_soon(self._loop.call_soon, self._flush)
        self._unsent.append((number, item))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            message = _decode(unread[_LENGTH.size : end])
            del unread[:end]
            for number, item in message:
                self.receive(number, item)

    def _flush(self) -> None:
        items, self._unsent = self._unsent, []
        if items and not self._transport.is_closing():
            try:
                message = _encode(items)
            except (TypeError, OverflowError):  # its calls must fail, not wait for ever
                self._transport.abort()
                raise
            self._transport.write(_LENGTH.pack(len(message)) + message)


class _HandlerEnd(_Connection):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def receive(self, number: int, item: _Item) -> None:
        if isinstance(item, dict):
            task = self._tasks[number] = self._loop.create_task(self._answer(number, item))
            task.add_done_callback(lambda _: self._tasks.pop(number))
        elif number in self._tasks:
            self._tasks[number].cancel()

    def connection_lost(self, error: Exception | None) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _answer(self, number: int, body: Body) -> None:
        end: _Item = None
        has_begun = False

        def send(chunk: Body) -> None:
            nonlocal has_begun
            self.send(number, chunk)
            if not has_begun:  # a first token does not wait while the next step is scheduled
                has_begun = True
                self._flush()

        try:
            await self._handler(body, send)
        except BadInput as error:
            end = (True, str(error))
        except (Unavailable, RunFailed) as error:
            _log.warning("request failed: %s", error)
            end = (False, str(error))
        except Exception as error:
            _log.exception("a handler failed")
            end = (False, repr(error))
        finally:
            self.send(number, end)


class _CallerEnd(_Connection):
    def __init__(self, address: str) -> None:
        super().__init__()
        self.is_closed = False
        self.calls: dict[int, _MultiplexedCall] = {}
        self.numbers = itertools.count()
        self.opening = self._loop.create_task(self._open(address))

    def receive(self, number: int, item: _Item) -> None:
        call = self.calls.get(number) if isinstance(item, dict) else self.calls.pop(number, None)
        if call:
            call.put(item)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True
        while self.calls:
            self.calls.popitem()[1].put((False, "the connection to it was lost"))

    async def _open(self, address: str) -> None:
        unix = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if unix.connect_ex(address):  # uvloop cannot reach an abstract address by itself
            unix.close()
            self.is_closed = True
        else:
            await self._loop.create_unix_connection(lambda: self, sock=unix)


class _MultiplexedCall:
    def __init__(self, connection: _CallerEnd, body: Body) -> None:
        self._connection, self._number = connection, next(connection.numbers)
        self._unsent: Body | None = body
        self._items: deque[_Item] = deque()
        self._waiter: asyncio.Future[None] | None = None

    async def next(self) -> Body | None:
        if self._unsent is not None:
            connection = self._connection
            if not connection.opening.done():
                await asyncio.shield(connection.opening)
            if connection.is_closed:
                raise Unreachable("it takes no connection")
            connection.calls[self._number] = self
            connection.send(self._number, self._unsent)
            self._unsent = None
        if not self._items:
            self._waiter = asyncio.Future()
            await self._waiter
        item = self._items.popleft()
        if isinstance(item, dict):
            return item
        self._items.append(item)  # the end stays the end
        if item is None:
            return None
        raise (BadInput if item[0] else Unavailable)(item[1])

    def stop(self) -> None:
        if self._connection.calls.pop(self._number, None):
            self._connection.send(self._number, None)

    def put(self, item: _Item) -> None:
        self._items.append(item)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class MultiplexedEndpoint(Endpoint):
    """Takes calls through Dynamo, and at a socket of its own."""

    def __init__(self, runtime: Runtime, path: str, handler: Handler) -> None:
        super().__init__(runtime.endpoint(path), handler)
        server = listen(_address(path, self.instance_id), handler)
        self.serving.add_done_callback(lambda _: server.result().close())


class MultiplexedClient(EndpointClient):
    """Finds instances through Dynamo, and calls them at their sockets."""

    def __init__(self, client: Any, path: str) -> None:
        super().__init__(client)
        self._path = path
        self._connections: dict[int, _CallerEnd] = {}

    def call(self, instance_id: int, body: Body) -> Call:
        return _MultiplexedCall(self._connection(instance_id), body)

    def _connection(self, instance_id: int) -> _CallerEnd:
        connection = self._connections.get(instance_id)
        if connection is None or connection.is_closed:
            self._connections = {k: v for k, v in self._connections.items() if not v.is_closed}
            connection = _CallerEnd(_address(self._path, instance_id))
            self._connections[instance_id] = connection
        return connection


async def multiplexed_client(runtime: Runtime, path: str) -> EndpointClient:
    """Multiplexed if the whole deployment is on this machine."""
    if os.environ.get(SWITCH) == "0" or not is_loopback(os.environ.get("DYN_TCP_RPC_HOST", "")):
        return await runtime.client(path)
    return MultiplexedClient(await runtime.endpoint(path).client(), path)


def listen(address: str, handler: Handler) -> "asyncio.Future[asyncio.Server]":
    """Serves for as long as the result is kept."""
    unix = socket.socket(socket.AF_UNIX)
    unix.bind(address)
    unix.listen()
    loop = asyncio.get_running_loop()
    return loop.create_task(loop.create_unix_server(lambda: _HandlerEnd(handler), sock=unix))


def _address(path: str, instance_id: int) -> str:
    """In the abstract namespace, which is as private as loopback and leaves no file behind."""
    return f"\0{path}.{instance_id:x}"
