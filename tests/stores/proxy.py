"""A relay to a test's server that can lose a commit, or the answer to one."""

from __future__ import annotations

import contextlib
import select
import socket
import threading

MARK = b"the commit to lose"


class Proxy:
    """Cuts the first connection to carry `MARK`, at that request or just after passing it on."""

    def __init__(self, port, *, delivers, then_refuses=False):
        self._target, self._delivers, self._then_refuses = port, delivers, then_refuses
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.has_cut = threading.Event()
        self.refusing = False
        self._closed = False
        self._peers = {}
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()
        for each in (self._listener, *self._peers):
            each.close()

    def _run(self):
        while not self._closed:
            for ready in select.select([self._listener, *self._peers], [], [], 0.02)[0]:
                if ready is self._listener:
                    self._accept()
                elif ready in self._peers:
                    self._relay(ready)

    def _accept(self):
        client, _ = self._listener.accept()
        if self.refusing:
            client.close()
        else:
            server = socket.create_connection(("127.0.0.1", self._target))
            self._peers |= {client: server, server: client}

    def _relay(self, source):
        with contextlib.suppress(OSError):
            data = source.recv(1 << 16)
            cuts = MARK in data and not self.has_cut.is_set()
            if self._delivers or not cuts:
                self._peers[source].sendall(data)
            if cuts:
                self.refusing = self._then_refuses
                self.has_cut.set()
            elif data:
                return
        for each in (source, self._peers[source]):
            del self._peers[each]
            each.close()


class Link(Proxy):
    """One node's way to the server, which can stop carrying without a word to either end."""

    def __init__(self, port):
        self.carrying = threading.Event()
        self.carrying.set()
        super().__init__(port, delivers=True)

    def url(self, direct):
        return direct.replace(f":{self._target}/", f":{self.port}/")

    def _relay(self, source):
        self.carrying.wait()
        super()._relay(source)
