"""``python -m tests.simulation --seeds N [--first S] [--jobs J]``, or ``--seed S`` for a trace."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections import Counter

from tests.simulation.seeds import simulate

_FAILURES_SHOWN = 20
_PROGRESS_SECONDS = 30


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=int, default=500, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="processes to use")
    parser.add_argument("--seed", type=int, help="run this one alone, and print all that happens")
    parser.add_argument(
        "--coverage",
        nargs="?",
        const="",
        metavar="FILE",
        help="say how much of each package they reach, and put each file's gaps in FILE as JSON",
    )
    options = parser.parse_args()
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if options.seed is not None:
        outcome = simulate(options.seed, print)
        print(f"digest {outcome.digest}")
        print(_describe(outcome) if outcome.failure else f"seed {outcome.seed} passed")
        return bool(outcome.failure)
    if options.coverage is not None:
        from tests.simulation import reach

        same = [f"--{name}={getattr(options, name)}" for name in ("seeds", "first", "jobs")]
        return reach.measure(same, options.coverage)
    return _sweep(range(options.first, options.first + options.seeds), options.jobs)


def _sweep(seeds, jobs):
    began, times, seeds_with, failed = time.monotonic(), Counter(), Counter(), Counter()
    told_at = began
    with multiprocessing.Pool(jobs) if jobs > 1 else contextlib.nullcontext() as pool:
        for outcome in pool.imap(simulate, seeds, 20) if pool else map(simulate, seeds):
            times.update(outcome.reached)
            seeds_with.update(outcome.reached.keys())
            if outcome.failure:
                failed[outcome.failure[0]] += 1
                is_shown = failed.total() <= _FAILURES_SHOWN
                print(_describe(outcome) if is_shown else f"seed {outcome.seed} FAILED", flush=True)
            if time.monotonic() >= told_at + _PROGRESS_SECONDS:
                told_at = time.monotonic()
                so_far = (
                    f"seeds {seeds.start} to {outcome.seed} have run in {told_at - began:.0f} s"
                )
                print(f"{so_far}: {failed.total()} failed", flush=True)
        if pool:
            pool.close()  # Processes that are terminated would not save their coverage.
            pool.join()
    print(f"{'reached':<48}{'times':>10}{'seeds':>8}")
    for what in sorted(times):
        print(f"{what:<48}{times[what]:>10}{seeds_with[what]:>8}")
    seconds = time.monotonic() - began
    print(f"{len(seeds)} seeds in {seconds:.1f} s with {jobs} job(s): {failed.total()} failed")
    for check, count in failed.most_common():
        print(f"{count:>8}  {check}")
    if failed:
        print("To see one: python -m tests.simulation --seed S")
    return bool(failed)


def _describe(outcome):
    return "seed {} FAILED [{}] {}".format(outcome.seed, *outcome.failure)


if __name__ == "__main__":
    sys.exit(main())
