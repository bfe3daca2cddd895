"""The cluster of `tests.cluster.rig`, with a host for each part and faults in the network."""

import collections
import os
import time

from aion_actors.host import feed
from aion_actors.model.ids import shard_of
from tests.cluster import rig
from tests.faults.kill_load import PATIENCE_SECONDS, expect
from tests.partitions import checks, load
from tests.partitions.load import LEDGERS, QUEUES, Ledger
from tests.postgres import server

NODE_HOSTS = ("one", "two", "three")
HOSTS = (*NODE_HOSTS, "worker", "server")
_WRITERS = "SELECT client_port FROM pg_stat_activity WHERE client_addr = %s AND query ~ '^CALL'"


class Server(server.Server):
    def __init__(self, network):
        # Its shared memory is then in the sandbox, and not in /dev/shm.
        super().__init__(dynamic_shared_memory_type="sysv")
        self._network = network

    def start(self):
        address = self.settings["listen_addresses"] = self._network.addresses["server"]
        self.url = self.url.replace("127.0.0.1", address)
        (self.data / "pg_hba.conf").write_text(f"host all all {self._network.subnet} scram-sha-256")
        with self._network.inside("server"):
            super().start()


class Crew(rig.Crew):
    program = load.__name__

    def __init__(self, url, log, network):
        super().__init__(url, log)
        self._network, self.hosts = network, {}

    def _start(self, role):
        free = set(NODE_HOSTS) - {self.hosts[each] for each in self.pids}
        host = self.hosts[len(self.roles)] = min(free) if role == "engine" else "worker"
        with self._network.inside(host):
            super()._start(role)


class Rig(rig.Rig):
    """A fault returns the seconds that its takeover took, if it waits for one."""

    def __init__(self, server, folder, network, chance, hold_seconds, **keys):
        super().__init__(server, folder, **keys)
        self._network, self._chance, self._hold_seconds = network, chance, hold_seconds

    def cut(self, **ways):
        node = self._chance.choice(self.nodes)
        return self._until_replaced(node, lambda host: self._network.drop(host, **ways))

    def mute(self):
        """The node hears the server, which does not hear it."""
        return self.cut(received=False)

    def deafen(self):
        """The server hears the node, and carries out its commits, but no answer gets back."""
        return self.cut(sent=False)

    def reset_at_server(self):
        """The server sees the node's connections close, and the node is told nothing.

        Only a node with no commit under way can answer from memory, so the load pauses first.
        Then the node does nothing but query its own ledgers, while the others change them.
        """
        owned = {node: self._ledgers_of(node) for node in self.nodes}
        # The first owner commits all the time, for the schedule.
        first = self.first_owner()
        node = max(self.nodes, key=lambda each: (each != first, len(owned[each])))
        for each in self.crew.pids:
            load.orders_path(each).write_text(" ".join(map(str, owned[node] * (each == node))))
        self._until("idle queues", self._are_queues_idle)
        self._wait(0.1, 0.3)

        def strike(host):
            self._network.drop(host)
            assert self._network.reset("server", host)
            # So that no caller of theirs is waiting for the node when its ledgers move.
            self._await_takeover(set(self.nodes) - {node})
            for each in self.crew.pids.keys() - {node}:
                load.orders_path(each).unlink()

        return self._until_replaced(node, strike)

    def reset_at_node(self):
        """The node's connections fail, and the server keeps its ends of them."""
        assert self._network.reset(self._chance.choice([*NODE_HOSTS, "worker"]), "server")
        self._await_rounds()
        self._heal()

    def refuse(self):
        """Commits lose their answers, and then every call fails at once. They are left in doubt."""
        hosts = self._chance.sample([*NODE_HOSTS, "worker"], 2)
        for host in hosts:
            for (port,) in self._server.sql(_WRITERS, [self._network.addresses[host]]):
                self._network.drop_answers(host, port)
        self.crew.listen(0.3)
        for host in hosts:
            self._network.refuse(host)
            self._network.reset(host, "server")
        self.crew.listen(self._chance.uniform(2, 3))
        self._heal()

    def kill(self):
        return super().kill(self._chance.choice(self.nodes))

    def cut_worker(self):
        self._network.drop("worker")
        self._wait(1.1, 1.4)
        self._heal()

    def cut_server(self):
        self._network.drop("server")
        self._wait(0.5, 1.5)
        self._heal()

    def lose(self):
        self._network.drop(self._chance.choice(HOSTS), percent=self._chance.choice([5, 15, 30]))
        self._wait(0.5, 1)
        self._heal()

    def delay(self):
        """The longest are more than a short lease."""
        delays = self._chance.choice([(20, 20), (150, 150), (400, 0), (0, 400), (0, 1200)])
        self._network.delay(self._chance.choice(HOSTS), *delays)
        self._wait(0.5, 1)
        self._heal()

    def flap(self):
        """Two hosts at a time lose a way or both, and come back at any point of a takeover."""
        for _ in range(3):
            for host in self._chance.sample(HOSTS, 2):
                way = self._chance.choice([{}, {"sent": False}, {"received": False}])
                self._network.drop(host, **way)
            self._wait(0, 1.1)
            self._network.heal()
            self._wait(0, 0.2)
        self._heal()

    def audit(self):
        """End the load and check all that was recorded. Returns lines that say what there was."""
        self._rest()
        records, client = checks.read_calls(load.calls_path()), self._client
        calls = [each for each in records if each.verb != "pause"]
        pauses = [each for each in records if each.verb == "pause"]
        by_target = collections.defaultdict(list)
        for call in calls:
            by_target[call.target].append(call)
        for key in range(LEDGERS):
            ledger = client.entity(Ledger, key)
            # Behind every write that was sent, and whose caller has given up.
            ledger.call("last", timeout=PATIENCE_SECONDS)
            first, *final, last = ledger.query("entries", timeout=PATIENCE_SECONDS)
            expect(f"the ends of {ledger.id}", (first, last), ("first", "last"))
            opening = checks.Call("cast", ledger.id, 0, first)
            checks.check_linearizable([opening, *by_target[ledger.id]], [first, *final])
            ledger.delete()
        queues = self._audit_queues([call for call in calls if call.verb == "start"])
        runs = super().audit()
        lateness = checks.check_timely(calls, pauses, self._hold_seconds)
        longest = max((each.ended - each.began for each in pauses), default=0)
        outcomes = collections.Counter(call.outcome for call in calls)
        steps = self.crew.reports["acknowledged"].total()
        return [
            f"calls: {', '.join(f'{count} {kind}' for kind, count in outcomes.most_common())}",
            f"the latest answer came {lateness:.2f} s after its timeout",
            f"the longest pause of a whole process, which is not counted, was {longest:.2f} s",
            f"most at once: {queues}",
            f"{runs} runs, and {steps} acknowledged steps of the kills' load",
        ]

    def _audit_queues(self, starts):
        """A body that lost its place may overlap others. One whose result is recorded may not."""
        spans, jobs = collections.defaultdict(list), QUEUES["jobs"].limits
        groups = {call.target: call.entry for call in starts}
        runs = list(self._client.list(type="job"))
        acknowledged = {call.target for call in starts if call.outcome == "acknowledged"}
        expect("the lost jobs", acknowledged - {run.id for run in runs}, set())
        for run in runs:
            bodies = self._client.get(run.id).result(PATIENCE_SECONDS)
            whole = (bodies["near"][0], bodies["far"][1])
            for name, span in (bodies | {"jobs": whole, groups[run.id]: whole}).items():
                spans[name].append(span)
        most = {name: checks.most_at_once(each) for name, each in spans.items()}
        for name, count in most.items():
            limit = QUEUES[name].limits.concurrency if name in QUEUES else jobs.group_concurrency
            assert count <= limit, f"{count} at once in {name}, whose limit is {limit}"
        self._until("queues with no place taken", self._are_queues_idle)
        return ", ".join(f"{count} in {name}" for name, count in sorted(most.items()))

    def _audit_events(self):
        # After a longer outage a subscription is told, rightly, that it has missed events.
        if self._hold_seconds < feed.LEASE_SECONDS / 3:
            super()._audit_events()

    def _audit_log(self):
        """Only the server's absence is an error, and nothing is worth a traceback."""
        for line in self._log.read_text().splitlines():
            assert line.startswith(("INFO", "WARNING")) or "The store failed" in line, line
            assert "move slow or blocking work" not in line or "engine's own" not in line, line

    def _new_crew(self):
        os.environ["LEASE_SECONDS"] = str(self.store.lease_seconds)
        for key in range(LEDGERS):
            self._client.entity(Ledger, key).cast("first")
        # So that the first callers find the queues declared.
        load.open_engine(self._url).close()
        return Crew(self._url, self._log, self._network)

    def _until_replaced(self, node, strike):
        began = time.monotonic()
        strike(self.crew.hosts[node])
        seconds = self._await_takeover(set(self.nodes) - {node}) - began
        self._await_rounds(but=node)
        load.orders_path(node).unlink(missing_ok=True)
        self._heal()
        return seconds

    def _heal(self):
        self.crew.listen(self._hold_seconds * bool(self.crew.pids))
        self._network.heal()
        super()._heal()

    def _wait(self, least_leases, most_leases):
        self.crew.listen(self._chance.uniform(least_leases, most_leases) * self.store.lease_seconds)

    def _ledgers_of(self, node):
        shards, count = self.shards_of(node), self.store.shard_count
        ids = {key: self._client.entity(Ledger, key).id for key in range(LEDGERS)}
        return [key for key, id in ids.items() if shard_of(id, count) in shards]

    def _are_queues_idle(self):
        return not any(each.running or each.depth for each in self._client.queues.list())
