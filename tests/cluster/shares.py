"""Looking at who owns what."""

from aion_actors.model.ids import shard_of


def is_even(store, count):
    """Whether that many nodes own every shard between them, and differ by one at most."""
    sizes = [len(member.epochs) for member in store.members()]
    return len(sizes) == count and sum(sizes) == store.shard_count and max(sizes) - min(sizes) <= 1


def id_on(store, shard, prefix="run"):
    ids = (f"{prefix}-{number}" for number in range(100 * store.shard_count))
    return next(each for each in ids if shard_of(each, store.shard_count) == shard)
