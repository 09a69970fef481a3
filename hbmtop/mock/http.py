"""The mock servers' sockets, on one thread. A bare asyncio protocol, since importing aiohttp delays the first frame."""

import asyncio
import re
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import cast

from hbmtop.base import limits
from hbmtop.base.errors import HbmtopError
from hbmtop.mock.completions import Completion, Refusal
from hbmtop.mock.server import MockServer
from hbmtop.mock.world import World

_HEAD_BYTES = 65_536
_BACKLOG = 4096
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.001, 0.25
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[!->@-~]*)\S* HTTP/1\.([01])\r\n")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})")
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"

Now = Callable[[], AbstractContextManager[World]]


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", port))
    except OSError as error:
        bound.close()
        raise HbmtopError(f"The mock cannot listen on loopback: {error.strerror}.", "Check that `lo` is up.") from None
    return bound


class Sockets:
    """A port stays bound while its server is down, so that it refuses connections and no one else takes it."""

    def __init__(self, now: Now) -> None:
        self.now = now
        self.loop = asyncio.new_event_loop()
        self.connections: set[_Connection] = set()
        self._bound: dict[int, socket.socket] = {}
        self._timer: asyncio.Handle | None = None
        self._thread = threading.Thread(target=self.loop.run_forever, name="mock-http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def new_port(self) -> int:
        bound = _bind(0)
        port: int = bound.getsockname()[1]
        self._bound[port] = bound
        return port

    def set_listening(self, server: MockServer, listening: bool) -> None:
        """For any thread. A listening socket queues connections at once, before the loop turns to it."""
        bound = self._bound[server.port]
        if listening:
            bound.listen(_BACKLOG)
            bound.setblocking(False)
            self.loop.call_soon_threadsafe(self.loop.add_reader, bound, self._accept, bound, server)
        else:
            self.loop.call_soon_threadsafe(self._hang_up, server)

    def _accept(self, bound: socket.socket, server: MockServer) -> None:
        for _ in range(_BACKLOG):
            try:
                accepted, _ = bound.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of file descriptors: the connection waits, and the loop must not spin on it
                self.loop.remove_reader(bound)
                self.loop.call_later(_LONGEST_WAIT_S, self._accept_again, bound, server)
                return
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.loop.create_task(self.loop.connect_accepted_socket(lambda: _Connection(self, server), accepted))

    def _accept_again(self, bound: socket.socket, server: MockServer) -> None:
        if self._bound.get(server.port) is bound:
            self.loop.add_reader(bound, self._accept, bound, server)

    def _hang_up(self, server: MockServer) -> None:
        if (bound := self._bound.get(server.port)) is None:
            return
        self.loop.remove_reader(bound)
        for connection in list(self.connections):
            if connection.server is server:
                connection.transport.abort()
        with self.now() as world:
            bound.close()
            if server not in world.servers:  # it was stopped for good
                del self._bound[server.port]
                return
            self._bound[server.port] = _bind(server.port)
            if server.engine:  # it came back in the meantime
                self.set_listening(server, True)

    def pump_soon(self) -> None:
        if self._timer is None:
            self._timer = self.loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Send what the engines have made since the last time, and come back when the next step ends."""
        due, ends_s = [], []
        with self.now() as world:
            for connection in self.connections:
                if (completion := connection.completion) and (engine := connection.server.engine):
                    due.append((connection, engine.generated(completion.request)))
            for server in world.servers:
                if server.engine and not server.faults.hung and (end_s := server.engine.next_output_s) is not None:
                    ends_s.append(end_s - world.now_s)
        wait_s = max(_SHORTEST_WAIT_S, min([_LONGEST_WAIT_S, *ends_s]))
        self._timer = self.loop.call_later(wait_s, self._pump) if due else None
        for connection, generated in due:
            connection.send_tokens(generated)

    def wake(self) -> None:
        """An idle engine has been given work, so its first step ends before the timer does."""
        if isinstance(self._timer, asyncio.TimerHandle):
            self._timer.cancel()
            self._timer = None
        self.pump_soon()

    def close(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._end(), self.loop)
            self._thread.join()
        self.loop.close()
        for bound in self._bound.values():
            bound.close()

    async def _end(self) -> None:
        for bound in self._bound.values():
            self.loop.remove_reader(bound)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        for connection in list(self.connections):
            connection.transport.abort()
        self.loop.call_soon(self.loop.stop)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, sockets: Sockets, server: MockServer) -> None:
        self._sockets, self.server = sockets, server
        self.completion: Completion | None = None
        self._received = bytearray()
        self._keep_alive = self._continued = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._sockets.connections.add(self)

    def connection_lost(self, _error: Exception | None) -> None:
        self._sockets.connections.discard(self)
        if completion := self.completion:
            self.completion = None
            with self._sockets.now():
                if self.server.engine:
                    self.server.engine.abort(completion.request)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) > limits.REPLY_BYTES + _HEAD_BYTES:
            self.transport.abort()
        while self._received and not self.completion and not self.transport.is_closing():
            try:
                if not (request := self._take_request()):
                    return
                self._answer(*request)
            except Refusal as refusal:
                self._reply(refusal.status, refusal.body)

    def _take_request(self) -> tuple[str, str, bytes] | None:
        """The method, path and body, once all of them are here."""
        end = self._received.find(b"\r\n\r\n", 0, _HEAD_BYTES) + 4
        if end < 4 and len(self._received) < _HEAD_BYTES:
            return None
        line, head = _REQUEST_LINE.match(bytes(self._received[:end])), self._received[:end].lower()
        size = int(length[1]) if (length := _LENGTH.search(head)) else 0
        self._keep_alive = False
        if not line or size > limits.REPLY_BYTES or b"\r\ntransfer-encoding:" in head:
            raise Refusal("The mock takes HTTP/1 requests with a Content-Length of at most 16 MiB.")
        if len(self._received) < end + size:
            if b"\r\nexpect: 100-continue" in head and not self._continued:
                self._continued = True
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return None
        body = bytes(self._received[end : end + size])
        del self._received[: end + size]
        self._keep_alive, self._continued = line[3] == b"1" and b"\r\nconnection: close" not in head, False
        return line[1].decode(), line[2].decode(), body

    def _answer(self, method: str, path: str, body: bytes) -> None:
        if (method, path) == ("POST", "/v1/completions"):
            return self._complete(Completion(body, self.server.identity, self.server.limits.block_size))
        with self._sockets.now():
            engine, reply = self.server.engine, self.server.reply(path) if method == "GET" else None
        if engine is None:
            return self.transport.abort()
        if reply is None:
            return self._reply(404, b'{"detail":"Not Found"}')
        return self._reply(200, reply, "text/plain; version=0.0.4" if path == "/metrics" else "application/json")

    def _complete(self, completion: Completion) -> None:
        with self._sockets.now() as world:
            if not (engine := self.server.engine):
                return self.transport.abort()
            was_idle = engine.next_output_s is None
            completion.request.arrived_s, self.completion = world.now_s, completion
            engine.submit(completion.request)
        if completion.stream:
            self.transport.write(_STREAM_HEAD)
        return self._sockets.wake() if was_idle else self._sockets.pump_soon()

    def send_tokens(self, generated: int) -> None:
        completion = self.completion
        if not completion or generated == completion.sent or self.transport.is_closing():
            return
        done = generated == completion.request.output_len
        if completion.stream:
            events = completion.events(generated, 1 + self.server.limits.draft_len)
            self.transport.write(b"%x\r\n%b\r\n%b" % (len(events), events, b"0\r\n\r\n" if done else b""))
        elif done:
            self._reply(200, completion.whole())
        if done:
            self.completion = None
            self._end_of_reply()
            self.data_received(b"")

    def _reply(self, status: int, body: bytes, kind: str = "application/json") -> None:
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}"
        self.transport.write(head.encode() + b"\r\n\r\n" + body)
        self._end_of_reply()

    def _end_of_reply(self) -> None:
        if not self._keep_alive:
            self.transport.close()
