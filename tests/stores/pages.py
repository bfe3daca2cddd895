"""Finds things in a sound LMDB data file, so that tests can aim their damage."""

import mmap
import struct

PAGE = mmap.PAGESIZE
_NO_PAGE = 2**64 - 1


class Pages:
    def __init__(self, data):
        self.data = data
        self.commit, header = max((self._word(at + 144), at) for at in (0, PAGE))
        self.free_list_root = self._word(header + 80)
        self.list_of_tables = self._word(header + 128)
        self._roots = {
            bytes(data[start : end - 48]).rstrip(b"2"): self._word(end - 8)
            for start, end in self.records(self.list_of_tables)
        }

    def root(self, table):
        return self._roots[table]

    def leaves(self, table):
        return self._leaves_under(self.root(table))

    def leaf_with(self, table, prefix):
        """The first leaf that has a key beginning with `prefix`."""
        return next(
            leaf
            for leaf in self.leaves(table)
            if any(self.data.startswith(prefix, start) for start, _ in self.records(leaf))
        )

    def branch(self, page):
        """The lowest key and the page of each child."""
        return [
            (bytes(self.data[start : start + key_bytes]), low)
            for start, low, _, key_bytes in self._nodes(page)
        ]

    def records(self, page):
        """Where each key starts, and where it ends with any value that is in the page."""
        return [
            (start, start + key_bytes + (0 if flags == 1 else size))
            for start, size, flags, key_bytes in self._nodes(page)
        ]

    def _leaves_under(self, page):
        if page == _NO_PAGE:
            return []
        if self.data[page * PAGE + 10] == 2:
            return [page]
        return [leaf for _, child in self.branch(page) for leaf in self._leaves_under(child)]

    def _nodes(self, page):
        (lower,) = struct.unpack_from("H", self.data, page * PAGE + 12)
        for offset in struct.unpack_from(f"{(lower - 16) // 2}H", self.data, page * PAGE + 16):
            node = page * PAGE + offset
            yield node + 8, *struct.unpack_from("IHH", self.data, node)

    def _word(self, offset):
        return struct.unpack_from("N", self.data, offset)[0]
