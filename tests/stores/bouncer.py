"""A throwaway PgBouncer on loopback, in front of a test's server."""

import contextlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

from benchmarks.servers import LOOPBACK, running
from tests.support import require, wait_for


@contextlib.contextmanager
def bouncer(server, **settings):
    """Gives the server's URL by way of the pooler."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    require("pgbouncer", None if program else "PgBouncer is not installed, so it is not tested")
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="aion-pgbouncer-") as name:
        users, config, log = (Path(name, each) for each in ("users", "pgbouncer.ini", "log"))
        users.write_text(f'"bench" "{server.password}"\n')
        settings = {
            "listen_addr": LOOPBACK,
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": users,
            "pool_mode": "transaction",
            # It refuses to run as root, and reads its files before it changes user.
            **({"user": "nobody"} if os.geteuid() == 0 else {}),
            **settings,
        }
        lines = ["[databases]", f"* = host={LOOPBACK} port={server.port}", "[pgbouncer]"]
        config.write_text("\n".join(lines + [f"{key} = {each}" for key, each in settings.items()]))
        with running([program, config], log) as process:
            wait_for(lambda: "process up" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield server.url.replace(f":{server.port}/", f":{port}/")
