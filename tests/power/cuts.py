"""Chooses the moments of power cuts in recordings, and checks what each leaves."""

import collections
import json
import shutil

from tests.power.disk import Disk, check_complete, write_tree
from tests.power.promises import Promises
from tests.power.recording import read_log, run_python

ONE_TO_THE_END_IN = 10
# Such moments are few, and what they can leave differs more than what a commit can.
_WEIGHT_WITH_UNSYNCED_NAMES = 3


class Broken(AssertionError):
    """An image does not keep a promise."""


def record(shim, folder, seed, names):
    """Returns each scenario's recordings, by their folders, once they are shown to be complete."""
    run_python(shim, "-m", "tests.power.scenarios", folder, seed, *names)
    return {name: read_recordings(folder, name) for name in names}


def read_recordings(folder, name):
    roots = sorted(each for each in folder.glob(f"{name}-*") if each.is_dir())
    recordings = {root: read_log(root) for root in roots}
    for root, records in recordings.items():
        check_complete(root, records)
    return recordings


def moments(records):
    """Yields the position, the disk and the promises just before each sync ends, and at the end.

    A cut at any other moment can leave only what the next of these can, and has promised less.
    """
    disk, promises = Disk(), Promises()
    for record in records:
        if record.word == "synced" and promises.store:
            yield record.position, disk, promises
        disk.apply(record)
        if record.word == "note":
            promises.add(*json.loads(record.data))
    yield "the end", disk, promises


def check_images(recordings, count, chance):
    """Check `count` images, spread evenly over the moments. A broken one is kept."""
    places = [
        (root, position)
        for root, records in recordings.items()
        for position, disk, _ in moments(records)
        for _ in range(_WEIGHT_WITH_UNSYNCED_NAMES if disk.unsynced_names() else 1)
    ]
    rounds, rest = divmod(count, len(places))
    wanted = collections.Counter(places * rounds + chance.sample(places, rest))
    tally = collections.Counter(moments=len(set(places)), cut=len(wanted))
    for root, records in recordings.items():
        for position, disk, promises in moments(records):
            for _ in range(wanted[root, position]):
                to_the_end = chance.randrange(ONE_TO_THE_END_IN) == 0
                check_image(root, position, disk.after_cut(chance), promises, to_the_end)
                tally.update(images=1, ended=to_the_end, facts=len(promises.facts))
    return tally


def check_image(root, position, tree, promises, to_the_end=False):
    image = root.with_name("image")
    write_tree(image, tree)
    try:
        promises.check(image, to_the_end=to_the_end)
    except Exception as error:
        kept = root.with_name("broken")
        shutil.rmtree(kept, ignore_errors=True)
        write_tree(kept, tree)
        raise Broken(f"{root.name}, cut at {position}: {error!r}; the image is {kept}") from error
    finally:
        shutil.rmtree(image)
