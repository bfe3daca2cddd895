"""Random faults in a loaded cluster: ``python -m tests.cluster.faults --rounds N [--seed S]``.

Three nodes and a client run on a throwaway PostgreSQL. The seed fixes the faults and their victims,
but not what those are doing by then. ``--lease default --only kill freeze`` measures the takeover.
"""

import argparse
import collections
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from tests.cluster.rig import Rig
from tests.postgres.server import Server

_FAULTS = ("kill", "freeze", "stutter", "replace", "restart")


def strike(rig, fault, chance):
    """Returns the seconds that a takeover took, if the fault waits for one."""
    node, lease_seconds = chance.choice(rig.nodes), rig.store.lease_seconds
    # So that the fault falls anywhere between two renewals.
    rig.crew.listen(chance.uniform(0, lease_seconds / 5))
    if fault == "stutter":
        return rig.stutter(node, chance.uniform(0.7, 1.3) * lease_seconds)
    if fault == "restart":
        seconds = chance.choice([0, chance.uniform(0, 2) * lease_seconds])
        return rig.restart_server(immediate=chance.random() < 0.5, down_seconds=seconds)
    return getattr(rig, fault)(node)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--lease", default="2s", help="a duration, or 'default'")
    parser.add_argument("--only", nargs="+", choices=_FAULTS, default=_FAULTS)
    options = parser.parse_args()
    # The server would otherwise outlive this program.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"seed {options.seed}", flush=True)
    chance, began = random.Random(options.seed), time.monotonic()
    keys = {} if options.lease == "default" else {"lease": options.lease}
    takeovers = collections.defaultdict(list)
    with (
        Server(fsync="on") as server,
        tempfile.TemporaryDirectory(prefix="aion-faults-") as folder,
        Rig(server, Path(folder), **keys) as rig,
    ):
        for done, fault in enumerate(chance.choices(options.only, k=options.rounds), 1):
            note = ""
            if (seconds := strike(rig, fault, chance)) is not None:
                takeovers[fault].append(seconds)
                note = f", taken over in {seconds:.2f} s"
            print(f"{done}: {fault}{note}", flush=True)
        runs, steps = rig.audit(), rig.crew.reports["acknowledged"].total()
    for fault, times in takeovers.items():
        middle, longest = statistics.median(times), max(times)
        print(f"{len(times)} takeovers ({fault}): median {middle:.2f} s, longest {longest:.2f} s")
    print(
        f"passed: {options.rounds} faults, {steps} acknowledgements, {runs} runs, "
        f"nothing lost or repeated, in {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    main()
