"""Cut the power to real engines: ``python -m tests.power --images N [--seed S]``.

The seed fixes the work and the choices, but not how threads and processes take turns. So after a
failure the recordings and the image are kept.
"""

import argparse
import collections
import logging
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.power import cuts
from tests.power.recording import build_shim, why_unavailable
from tests.power.scenarios import SCENARIOS

_IMAGES_PER_ROUND = 2500
"""After so many, everything is recorded anew, with other work and other timing."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, required=True)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    options = parser.parse_args()
    if problem := why_unavailable():
        return problem
    os.environ.pop("AION_ENCRYPTION_KEYS", None)
    logging.basicConfig(level=logging.ERROR)
    top = Path(tempfile.mkdtemp(prefix="aion-power-"))
    print(f"seed {options.seed}, in {top}", flush=True)
    shim, chance, began = build_shim(top), random.Random(options.seed), time.monotonic()
    total = collections.Counter()
    while count := min(options.images - total["images"], _IMAGES_PER_ROUND):
        (folder := top / "round").mkdir()
        scenarios = cuts.record(shim, folder, chance.randrange(2**32), options.only)
        for index, (name, recordings) in enumerate(scenarios.items()):
            tally = cuts.check_images(recordings, (count + index) // len(scenarios), chance)
            total.update(tally, recordings=len(recordings))
            print(f"{name}: {summary(tally)}", flush=True)
        shutil.rmtree(folder)
    shutil.rmtree(top)
    seconds = time.monotonic() - began
    print(f"passed: {summary(total)}, from {total['recordings']} recordings, in {seconds:.0f} s")
    return 0


def summary(tally):
    return (
        f"{tally['images']} images at {tally['cut']} of {tally['moments']} moments, "
        f"{tally['ended']} run to their ends, {tally['facts']} acknowledgements found"
    )


if __name__ == "__main__":
    sys.exit(main())
