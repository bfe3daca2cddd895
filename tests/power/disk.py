"""A disk with a cache: it follows a recording, and gives what a power cut could leave.

It promises no more than POSIX does, except that a sector is written whole or not at all, and that
a rename is atomic. A file's sync does not cover its name, and a folder's covers only its names.
"""

import itertools
import json
import zlib
from typing import NamedTuple

from tests.power.recording import SYNCS

SECTOR = 512


class Incomplete(AssertionError):
    """The program has changed a file in a way that the shim did not record."""


class Version(NamedTuple):
    position: int
    """Of the record that made it."""
    value: object


class File:
    def __init__(self):
        self.cached = bytearray()
        self.synced = bytearray()
        self._sectors = {}
        """For each sector that is not synced, all that it has held since it was."""
        self._sizes = []

    def write(self, position, offset, data):
        if offset + len(data) > len(self.cached):
            self.resize(position, offset + len(data))
        self.cached[offset : offset + len(data)] = data
        self._dirty(position, offset, offset + len(data))

    def write_changes(self, position, offset, data):
        for start in range(0, len(data), SECTOR):
            piece, at = data[start : start + SECTOR], offset + start
            if self.cached[at : at + len(piece)] != piece:
                self.write(position, at, piece)

    def resize(self, position, size):
        before = len(self.cached)
        _resize(self.cached, size)
        self._sizes.append(Version(position, size))
        if size < before:
            self._dirty(position, size, before)

    def sync(self, position, span=None):
        """Make lasting what was written before `position`: all of it, or the bytes in `span`."""
        if span is None:
            if sizes := _take_before(self._sizes, position):
                _resize(self.synced, sizes[-1].value)
        elif span[1] > len(self.synced):
            _resize(self.synced, span[1])
            self._sizes = [
                each for each in self._sizes if each.value > span[1] or each.position > position
            ]
        for sector in _sectors_of(*span) if span else list(self._sectors):
            if versions := _take_before(self._sectors.get(sector, []), position):
                _put(self.synced, sector, versions[-1].value)
            if not self._sectors.get(sector):
                self._sectors.pop(sector, None)

    def after_cut(self, chance):
        data, size = bytearray(self.synced), len(self.synced)
        if sizes := _some_of(self._sizes, chance):
            size = sizes[-1].value
        if size > len(data) and chance.random() < 0.25:
            size = max(len(data), chance.randrange(size) // SECTOR * SECTOR)
        _resize(data, size)
        if chance.random() < 0.5:
            # The size got there before the data, and the new blocks hold what they held before.
            for sector in self._sectors:
                if sector * SECTOR >= len(self.synced):
                    _put(data, sector, chance.randbytes(SECTOR))
        writes = [(sector, each) for sector, versions in self._sectors.items() for each in versions]
        for sector, version in _some_of(writes, chance):
            _put(data, sector, version.value)
        return data

    def _dirty(self, position, start, end):
        for sector in _sectors_of(start, end):
            content = bytes(self.cached[sector * SECTOR : (sector + 1) * SECTOR])
            versions = self._sectors.setdefault(sector, [])
            versions.append(Version(position, content.ljust(SECTOR, b"\0")))


class Folder:
    def __init__(self):
        self.synced = {}


class Disk:
    """A tree, as its methods give it, is a dict of names, with bytes for each file."""

    def __init__(self):
        self._root = Folder()
        self._by_inode = {}
        self._namings = []
        """Changes to folders that are not synced. Each maps (folder, name) to a node or None."""
        self._syncs = {}

    def apply(self, record):
        position, word, a, b, c, data = record
        nodes = self._by_inode
        match word:
            case "note":
                if (fact := json.loads(data))[0] == "root":
                    nodes[fact[1]] = self._root
            case "write":
                nodes[a].write(position, b, data)
            case "mapped":
                nodes[a].write_changes(position, b, data.ljust(c, b"\0"))
            case "size":
                nodes[a].resize(position, b)
            case "checksum":
                if zlib.adler32(nodes[a].cached) != b:
                    raise Incomplete(f"a file differs from its replay at {position} in the log")
            case "create" | "mkdir" | "link" | "unlink":
                if word in ("create", "mkdir"):
                    nodes[b] = File() if word == "create" else Folder()
                if a:
                    node = None if word == "unlink" else nodes[b]
                    self._namings.append(Version(position, {(nodes[a], data.decode()): node}))
            case "rename":
                old, new = data.decode().split("/")
                changes = {(nodes[a], old): None, (nodes[b], new): nodes[c]}
                self._namings.append(Version(position, changes))
            case "synced":
                self._sync(*self._syncs.pop(a))
            case _:
                assert word in SYNCS, word
                self._syncs[position] = (
                    nodes[a],
                    position,
                    (b, b + c) if word == "dsync" else None,
                )

    def unsynced_names(self):
        return len(self._namings)

    def cached(self):
        """The tree that programs see."""
        return self._tree(self._namings, lambda file: file.cached)

    def after_cut(self, chance):
        return self._tree(_some_of(self._namings, chance), lambda file: file.after_cut(chance))

    def after_losing_names(self):
        """Yields trees that have no unsynced byte, and lack one change to a folder, or all."""
        namings = self._namings
        for kept in [[], *(namings[:i] + namings[i + 1 :] for i in range(len(namings)))]:
            yield self._tree(kept, lambda file: file.synced)

    def _sync(self, node, position, span):
        if isinstance(node, File):
            return node.sync(position, span)
        for made, changes in self._namings:
            for folder, name in list(changes):
                if folder is node and made < position:
                    node.synced[name] = changes.pop((folder, name))
        self._namings = [each for each in self._namings if each.value]

    def _tree(self, namings, content_of):
        contents = {}  # A file with two names has one content.

        def tree_of(node):
            if isinstance(node, File):
                if node not in contents:
                    contents[node] = content_of(node)
                return contents[node]
            entries = dict(node.synced)
            for _, changes in namings:
                entries |= {name: to for (folder, name), to in changes.items() if folder is node}
            return {name: tree_of(each) for name, each in entries.items() if each is not None}

        return tree_of(self._root)


def read_tree(path):
    if path.is_dir():
        return {each.name: read_tree(each) for each in path.iterdir()}
    return path.read_bytes()


def write_tree(path, tree):
    if isinstance(tree, dict):
        path.mkdir()
        for name, each in tree.items():
            write_tree(path / name, each)
    else:
        path.write_bytes(tree)


def check_complete(root, records):
    """Raise unless replaying all of the recording gives the real folder, byte for byte."""
    disk = Disk()
    for record in records:
        disk.apply(record)
    if disk.cached() != read_tree(root):
        raise Incomplete(f"{root} differs from its replay")


def _some_of(changes, chance):
    """Any subset can come out. Coin tosses alone would seldom give the extreme ones."""
    if not changes:
        return []
    one, share = chance.randrange(len(changes)), chance.random()
    keeps = chance.choice(
        [
            lambda index: False,
            lambda index: True,
            lambda index: index == one,
            lambda index: index != one,
            lambda index: index < one,
            lambda index: index >= one,
            lambda index: chance.random() < share,
            lambda index: chance.random() < 0.5,
        ]
    )
    return [each for index, each in enumerate(changes) if keeps(index)]


def _take_before(versions, position):
    taken = list(itertools.takewhile(lambda each: each.position < position, versions))
    del versions[: len(taken)]
    return taken


def _sectors_of(start, end):
    return range(start // SECTOR, (end + SECTOR - 1) // SECTOR)


def _resize(data, size):
    data[size:] = bytes(max(size - len(data), 0))


def _put(data, sector, content):
    """As much of it as lies within the file."""
    start = sector * SECTOR
    data[start : start + SECTOR] = content[: max(len(data) - start, 0)]
