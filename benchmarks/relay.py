"""A TCP relay on loopback that delays what it passes on, as a network between machines would."""

from __future__ import annotations

import contextlib
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from benchmarks.servers import LOOPBACK


@contextlib.contextmanager
def delayed(port: int, round_trip_seconds: float) -> Iterator[int]:
    """Yield a port that leads to `port` through a relay, which runs in a process of its own."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        arguments = map(str, (listener.fileno(), port, round_trip_seconds / 2))
        command = [sys.executable, "-m", "benchmarks.relay", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            yield listener.getsockname()[1]


def _in_background(function: Callable[..., None], *args: object) -> None:
    # Threads, because asyncio rounds each wait up to a whole millisecond.
    threading.Thread(target=function, args=args, daemon=True).start()


def _forward(source: socket.socket, target: socket.socket, seconds: float) -> None:
    """Reading goes on while earlier bytes wait, so that their delays overlap and do not add up."""
    chunks: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def write() -> None:
        with contextlib.suppress(OSError):
            for due, chunk in iter(chunks.get, None):
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _in_background(write)
    with contextlib.suppress(OSError):
        while chunk := source.recv(2**16):
            chunks.put((time.monotonic() + seconds, chunk))
    chunks.put(None)


def _serve(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection((LOOPBACK, port))
        _in_background(_forward, client, server, seconds)
        _in_background(_forward, server, client, seconds)


if __name__ == "__main__":
    descriptor, port, seconds = sys.argv[1:]
    _in_background(_serve, socket.socket(fileno=int(descriptor)), int(port), float(seconds))
    # The pipe closes when the process that started this one is done with it, or dies.
    sys.stdin.read()
