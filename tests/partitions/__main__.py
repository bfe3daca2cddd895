"""Random faults in a cluster's network: ``python -m tests.partitions --rounds N [--seed S]``.

Three nodes, a worker and PostgreSQL each have a network namespace. Every kind of fault comes once
before any comes again. The seed fixes the faults, but not what the cluster is doing by then.
``--lease default --only kill cut`` measures the takeover.
"""

import argparse
import collections
import os
import random
import shutil
import statistics
import sys
import time
from pathlib import Path

from tests.partitions import load
from tests.partitions.network import Network, is_sandboxed, missing, sandboxed
from tests.partitions.rig import HOSTS, Rig, Server
from tests.postgres import server

FAULTS = (
    *("cut", "mute", "deafen", "cut_worker", "cut_server", "flap"),
    *("lose", "delay", "reset_at_server", "reset_at_node", "refuse", "kill"),
)


def strike(rig, options, chance):
    takeovers, deck = collections.defaultdict(list), []
    for done in range(1, options.rounds + 1):
        deck = deck or chance.sample(options.only, len(options.only))
        # So that the fault falls anywhere between two renewals.
        rig.crew.listen(chance.uniform(0, 0.5))
        fault, began, note = deck.pop(), time.monotonic(), ""
        if (seconds := getattr(rig, fault)()) is not None:
            takeovers[fault].append(seconds)
            note = f", taken over in {seconds:.2f} s"
        print(f"{done}: {fault}{note}, whole in {time.monotonic() - began:.1f} s", flush=True)
    for fault, times in takeovers.items():
        middle, longest = statistics.median(times), max(times)
        print(f"{len(times)} takeovers ({fault}): median {middle:.2f} s, longest {longest:.2f} s")


def run(options):
    print(f"seed {options.seed}", flush=True)
    chance, began, network = random.Random(options.seed), time.monotonic(), Network(HOSTS)
    keys = {"shards": options.shards}
    keys |= {} if options.lease == "default" else {"lease": options.lease}
    folder = load.folder()
    folder.mkdir()
    try:
        with (
            Server(network) as postgres,
            Rig(postgres, folder, network, chance, options.hold, **keys) as rig,
        ):
            strike(rig, options, chance)
            print(*rig.audit(), sep="\n")
    finally:
        if options.keep:
            shutil.copytree(folder, options.keep, dirs_exist_ok=True)
    print(f"passed: {options.rounds} faults in {time.monotonic() - began:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--lease", default="3s", help="a duration, or 'default'")
    parser.add_argument("--shards", type=int, default=64)
    parser.add_argument("--hold", type=float, default=0, help="seconds more that each fault lasts")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--keep", type=Path, help="a folder for the log and the recorded calls")
    options = parser.parse_args()
    if is_sandboxed():
        run(options)
    elif problem := missing() or server.missing():
        sys.exit(problem)
    else:
        command = sandboxed(sys.executable, "-m", __package__, *sys.argv[1:])
        os.execvp(command[0], command)


if __name__ == "__main__":
    main()
