"""An empty store for each of a thousand tests. A schema each would cost more than the tests do."""

import itertools

import aion_actors as aion

# Enough that two runs are usually of different shards, and few enough to open quickly.
SHARDS = 4


class ReusedSchema:
    def __init__(self, server, connection):
        self._server, self._connection = server, connection
        self._names = (f"reused_{number}" for number in itertools.count())
        self._create()

    def empty_url(self):
        """If a node of the last test has not left, it may yet write, and so keeps its schema."""
        if self._connection.execute("SELECT FROM members").rowcount:
            self._create()
        else:
            self._connection.execute(
                "DELETE FROM heads; DELETE FROM chunks; DELETE FROM entries; DELETE FROM inbox"
            )
        return self._url

    def _create(self):
        name = next(self._names)
        self._url = self._server.new_url(schema=name, shards=SHARDS)
        aion.Client(self._url).close()
        self._connection.execute(f"SET search_path = {name}")
