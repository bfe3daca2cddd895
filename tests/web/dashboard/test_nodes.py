"""The pages and the probes of a store that several nodes share."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.stores.opening import open_store
from aion_actors.web import HttpServer
from tests.engine.helpers import waiter
from tests.support import PATIENCE_SECONDS, wait_for


@pytest.fixture
def serve():
    """Serves an engine or a client, and gives an HTTP client of it."""
    with contextlib.ExitStack() as stack:

        def serve(opened):
            server = stack.enter_context(HttpServer(stack.enter_context(opened), port=0))
            return stack.enter_context(httpx.Client(base_url=server.url, trust_env=False))

        yield serve


def shares(http):
    return [len(each["shards"]) for each in http.get("/api/nodes").json()["nodes"]]


def gauges(http, *names):
    lines = (line.split(" ") for line in http.get("/metrics").text.splitlines())
    found = {line[0]: line[1] for line in lines}
    return [float(found.get(f"aion_{name}", -1)) for name in names]


def test_the_nodes_page_leads_to_each_nodes_tree(visit, serve, postgres, postgres_url):
    url = f"{postgres_url}&aion_shards=4&aion_lease=4s"
    engine = aion.Engine(url, [waiter])
    http, _ = serve(engine), serve(aion.Engine(url, [waiter]))
    wait_for(lambda: shares(http) == [2, 2])
    ids = {}
    for id in "abcdefgh":
        engine.start(waiter, id=id).describe()
        ids[http.get("/api/nodes", params={"id": id}).json()["run"]["node"]["is_self"]] = id

    page = visit("nodes", at=str(http.base_url))
    expect(page.locator("main header")).to_contain_text("2 nodes, 4 shards")
    expect(page.locator("tbody tr").first).to_contain_text("serves this page")
    expect(page.get_by_text("Schedules, retention, trees")).to_have_count(1)
    assert postgres.password not in page.content()
    page.locator("tbody a").last.click()
    for is_self in (False, True):
        expect(page.get_by_role("link", name=ids[is_self], exact=True)).to_be_visible()
        expect(page.get_by_role("link", name=ids[not is_self], exact=True)).to_have_count(0)
        page.locator("nav.pager a[href]").click()
    assert gauges(http, "nodes", "shards_owned", "shards_unowned") == [2, 2, 0]


def test_shards_with_no_owner_are_told_of_and_fail_no_probe(visit, serve, postgres_url):
    url = f"{postgres_url}&aion_shards=4&aion_lease=1h"
    http = serve(aion.Client(url))
    assert (http.get("/health").status_code, gauges(http, "engine_up", "nodes")) == (503, [0, 0])
    with contextlib.closing(open_store(url)) as other:
        other.renew("elsewhere:1")
        other.acquire(0)
        health = http.get("/health")
        assert (health.status_code, health.json()["unowned_shards"]) == (200, 3)
        assert gauges(http, "nodes", "shards_owned", "shards_unowned") == [1, 0, 3]
        page = visit("nodes", at=str(http.base_url))
        expect(page.locator("tbody tr").last).to_contain_text("No owner1\N{EN DASH}3")
        expect(page.locator("#outage")).to_contain_text("No node owns 3 shards.")


def test_a_node_with_no_shards_is_healthy_and_repeats_no_others_figures(serve, postgres_url):
    url = f"{postgres_url}&aion_shards=1"
    owner, spare = (serve(aion.Engine(url, [waiter])) for _ in range(2))
    assert shares(spare) == [1, 0]
    health = spare.get("/health")
    assert (health.status_code, health.json()["is_owner"]) == (200, False)
    names = ("engine_up", "nodes", "shards_owned", "resident_runs")
    owner.post("/api/runs", json={"workflow": "waiter"}).raise_for_status()
    wait_for(lambda: gauges(owner, *names) == [1, 2, 1, 1])
    assert gauges(spare, *names) == [1, 2, 0, 0]


def test_a_node_whose_lease_has_run_out_is_unhealthy_until_it_renews(serve, postgres, postgres_url):
    url = f"{postgres_url}&aion_shards=1&aion_lease=1s"
    http = serve(aion.Engine(url, [waiter]))
    with postgres.connect() as holder, holder.transaction():
        # Its renewals wait for the row, while its reads go on.
        holder.execute(f"select from {postgres_url.rpartition('=')[2]}.members for update")
        with contextlib.closing(open_store(f"{postgres_url}&aion_lease=1h")) as other:
            other.renew("elsewhere:1")
            wait_for(lambda: [each.label for each in other.members()] == ["elsewhere:1"])
            health = http.get("/health")
    assert (health.status_code, health.json()["engine_running"]) == (503, True)
    assert health.json()["problem"] == "this node's lease has run out"
    wait_for(lambda: http.get("/health").status_code == 200)


def test_a_dead_nodes_heir_does_not_answer_for_its_tree(serve, postgres, postgres_url):
    url = f"{postgres_url}&aion_shards=1&aion_lease=1h"
    http, inbox = serve(aion.Client(url)), f"select from {postgres_url.rpartition('=')[2]}.inbox"
    with ThreadPoolExecutor() as pool:
        with contextlib.closing(open_store(url)) as dead:
            dead.renew("elsewhere:1")
            dead.acquire(0)
            asked = pool.submit(http.get, "/api/tree?node=elsewhere:1", timeout=PATIENCE_SECONDS)
            serve(aion.Engine(f"{postgres_url}&aion_lease=1s", [waiter]))
            wait_for(lambda: postgres.sql(inbox))
        error = asked.result().json()["error"]
    assert "elsewhere:1" in error["message"]


def test_a_lost_server_is_not_taken_for_a_missing_engine(visit, serve, own_postgres):
    http = serve(aion.Client(own_postgres.new_url()))
    own_postgres.stop()
    page = visit("nodes", at=str(http.base_url), refusals=True)
    expect(page.locator("#outage")).to_contain_text("The store cannot be read. cannot connect")
    assert own_postgres.password not in page.content()


def test_a_folder_has_one_node(visit):
    page = visit("nodes")
    expect(page.locator("main header")).to_contain_text("1 node, 1 shard")
    expect(page.locator("tbody tr")).to_contain_text("serves this page")
