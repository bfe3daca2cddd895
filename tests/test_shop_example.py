"""The shop example under uvicorn with several workers, over a loopback socket."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys

import httpx
import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS, wait_for
from tests.test_examples import EXAMPLES

WORKERS = 3
LAMP = {"item": "lamp", "price": 40, "address": "7 Secret Lane"}
KEY = aion.generate_key()
WAITING = {"status": "running", "stage": "awaiting approval"}
SHIPPED = {"status": "completed", "stage": "shipped"}


class Shop:
    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        wait_for(lambda: len(self.logged("startup complete")) >= WORKERS)
        (self.url,) = self.logged(r"running on (http://127\.0\.0\.1:\d+)")

    def logged(self, pattern):
        return re.findall(pattern, (self.folder / "log").read_text())

    def send(self, method, path, body=None, headers=None):
        """On a new connection each time, so that any worker may answer."""
        with httpx.Client(trust_env=False, verify=False, timeout=PATIENCE_SECONDS) as client:
            return client.request(method, self.url + path, json=body, headers=headers)

    def place(self, id, order=LAMP):
        return self.send("PUT", f"/orders/{id}", order).status_code

    def approve(self, id):
        return self.send("POST", f"/orders/{id}/approval").status_code

    def rows(self, query):
        with contextlib.closing(sqlite3.connect(self.folder / "shop.db")) as connection:
            return connection.execute(query).fetchall()

    def wait_until(self, id, state):
        wait_for(lambda: self.send("GET", f"/orders/{id}").json() == state)


@contextlib.contextmanager
def serving(parent, edit_orders=str):
    leftovers = shutil.ignore_patterns("*.aion", "shop.db*", "__pycache__")
    folder = shutil.copytree(EXAMPLES / "shop", parent / "shop", ignore=leftovers)
    (folder / "orders.py").write_text(edit_orders((folder / "orders.py").read_text()))
    (documented,) = re.findall(r"(?m)^ +(uvicorn .*)", (folder / "app.py").read_text())
    command = [sys.executable, "-m", *documented.split(), "--port=0"]
    environment = {name: value for name, value in os.environ.items() if name != "AION_STORE"}
    environment["AION_ENCRYPTION_KEYS"] = KEY
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        ) as server,
    ):
        try:
            yield Shop(folder, server)
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("shared")) as shop:
        yield shop


def test_repeated_requests_charge_and_ship_once(shop):
    desk = {**LAMP, "item": "desk", "price": 250}
    assert [shop.place("desk", desk) for _ in range(5)] == [202] * 5
    shop.wait_until("desk", WAITING)
    assert shop.approve("desk") == 202
    shop.wait_until("desk", SHIPPED)
    assert (shop.place("desk", desk), shop.approve("desk")) == (202, 202)
    assert shop.logged("charged 250|shipped 'desk'") == ["charged 250", "shipped 'desk'"]
    assert shop.rows("select price from sales where item = 'desk'") == [(250,)]


def test_an_approval_sent_at_once_follows_its_order_and_activities_log_the_request_id(shop):
    chair = {**LAMP, "item": "chair"}
    assert shop.send("PUT", "/orders/chair", chair, {"X-Request-Id": "r-17"}).status_code == 202
    assert shop.approve("chair") == 202
    shop.wait_until("chair", SHIPPED)
    assert shop.logged(r"\[r-17\] worker \d+: (\w+)") == ["charged", "shipped"]


def test_no_file_holds_an_address_in_plain_text(shop):
    shop.place("private")
    shop.wait_until("private", WAITING)
    assert LAMP["address"] in shop.send("GET", "/aion/api/runs/order-private/history").text
    files = [path for path in shop.folder.rglob("*") if path.is_file()]
    assert {"data.mdb", "shop.db"} <= {path.name for path in files}
    assert not [path for path in files if LAMP["address"].encode() in path.read_bytes()]


def test_what_cannot_be_done_is_refused_with_a_status_that_says_why(shop):
    assert shop.place("piano", {**LAMP, "item": "piano", "price": 9000}) == 202
    shop.wait_until("piano", {"status": "failed", "stage": "paying"})
    assert shop.place("piano") == 409
    assert shop.approve("piano") == 409
    assert shop.approve("unknown") == shop.send("GET", "/orders/unknown").status_code == 404
    assert shop.place("x" * 500) == shop.place("bare", {}) == 422
    assert shop.place("negative", {**LAMP, "price": -5}) == 422
    assert not shop.rows("select id from orders where id like 'xx%'")


def test_the_dashboard_and_its_api_are_mounted(shop):
    shop.place("regretted")
    shop.wait_until("regretted", WAITING)
    assert shop.send("GET", "/aion/").headers["content-type"].startswith("text/html")
    assert shop.send("POST", "/aion/api/runs/order-regretted/cancel", {}).is_success
    wait_for(lambda: shop.logged("refunded payment for 'order-regretted'"))


def test_a_stalled_order_has_a_status_and_no_stage(tmp_path):
    with serving(tmp_path, lambda code: code.replace("order.price", "order.cost")) as shop:
        shop.place("stuck")
        shop.wait_until("stuck", {"status": "stalled", "stage": None})
        assert "cost" in shop.send("GET", "/aion/api/runs/order-stuck").json()["reason"]


def test_an_open_event_stream_does_not_keep_the_shop_from_stopping(tmp_path):
    with serving(tmp_path) as shop:
        with httpx.stream("GET", f"{shop.url}/aion/api/events", trust_env=False) as stream:
            assert stream.status_code == 200
            shop.server.terminate()
            assert shop.server.wait(PATIENCE_SECONDS) == 0
        assert len(shop.logged("shutdown complete")) == WORKERS


def test_orders_outlive_the_owner_and_sigterm_stops_every_worker_cleanly(tmp_path):
    with serving(tmp_path) as shop:
        for id in ("before", "left open"):
            shop.place(id)
            shop.wait_until(id, WAITING)
        (owner,) = set(shop.logged(r"worker (\d+): charged"))
        assert os.getpgid(int(owner)) == shop.server.pid
        os.kill(int(owner), signal.SIGKILL)
        wait_for(lambda: shop.logged("has taken over") or len(shop.logged("startup c")) > WORKERS)

        assert shop.place("after") == 202
        for id in ("before", "after"):
            assert shop.approve(id) == 202
            shop.wait_until(id, SHIPPED)
        assert len(shop.logged("charged")) == 3
        assert len(shop.rows("select * from sales")) == 2
        assert owner not in shop.logged(r"worker (\d+): shipped")

        # uvicorn replaces the worker, and only one that has started can stop in good order.
        wait_for(lambda: len(shop.logged("startup complete")) > WORKERS)
        shop.server.terminate()
        assert shop.server.wait(PATIENCE_SECONDS) == 0
        assert len(shop.logged("shutdown complete")) == WORKERS
        assert not shop.logged("Traceback|ERROR")
    with aion.Engine(shop.folder / "shop.aion", encryption_keys=[KEY]) as engine:
        assert engine.is_owner
        assert engine.get("order-left open").status() == "running"
