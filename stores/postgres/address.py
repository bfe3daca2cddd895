"""What a URL says: where the server is, and which store on it."""

from __future__ import annotations

import contextlib
import os
import re
from hashlib import blake2b
from urllib.parse import quote, unquote

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict

from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue, StoreError

DEFAULT_SHARDS = 64
MAX_SHARDS = 1024

_OUR_KEYS = ("aion_schema", "aion_shards", "aion_lease")
_MAX_NAME_BYTES = 63
_MIN_LEASE_SECONDS, _MAX_LEASE_SECONDS = 0.1, 3600
_DEFAULTS = {
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_MALFORMED = (
    "the PostgreSQL URL is malformed; write postgresql://user:password@host:port/database?key=value"
    " with libpq's keys, and percent-encode any @ / ? & = % or space within a part (@ is %40)"
)
# libpq refuses keys that it does not know, so ours are taken out first.
_OUR_PAIR = re.compile(r"(?<=[?&])(aion_\w*)=([^&]*)&?")
# libpq ends the login at the first "@", unless a "/" comes before that. It would take part of a
# password with a bare "@" or "/" for the host or database, and show it in errors. And it would
# take all of "host?user=me" in "host?user=me@corp.example" for a login, and connect elsewhere.
# So a plain host is given its "/", and what is still in doubt is refused.
_HOST_BEFORE_KEYS = re.compile(r"^[\w.-]*(:\d+)?(?=\?\w+=)")
_MISPLACED_AT = re.compile(r"[^@/]*[@/][^?]*@|[^@/?]*\?\w+=[^/]*@")


@attrs.frozen
class Address:
    shown: str
    parameters: dict[str, str] = attrs.field(repr=False)
    """For libpq."""
    schema: str
    shard_count: int | None
    lease_seconds: float

    @property
    def digest(self) -> bytes:
        """Stands for the schema where a name must be short and plain."""
        return blake2b(self.schema.encode(), digest_size=8, person=b"aion-actors").digest()

    @property
    def channel(self) -> str:
        return f"aion_{self.digest.hex()}"


def parse(url: str) -> Address:
    if not url.isprintable():
        raise StoreError(
            "the PostgreSQL URL is malformed: it has a line break or another invisible character, "
            "perhaps at its end"
        )
    # The scheme may name a driver, as SQLAlchemy's does.
    rest = _HOST_BEFORE_KEYS.sub(r"\g<0>/", url.partition("://")[2])
    given = _parameters(_OUR_PAIR.sub("", rest))
    ours = _our_keys(rest)
    parameters = _DEFAULTS | given
    parameters["client_encoding"] = "UTF8"
    if "PGCONNECT_TIMEOUT" not in os.environ:
        parameters.setdefault("connect_timeout", "5")
    if "," in parameters.get("host", ""):
        parameters.setdefault("target_session_attrs", "read-write")
    return Address(
        _shown(given, ours),
        parameters,
        _schema(ours.get("aion_schema", "aion")),
        _shard_count(ours["aion_shards"]) if "aion_shards" in ours else None,
        _lease_seconds(ours.get("aion_lease", "10s")),
    )


def _parameters(rest: str) -> dict[str, str]:
    problem = ""
    try:
        if not _MISPLACED_AT.match(rest):
            found = conninfo_to_dict(f"postgresql://{rest}")
            return {key: str(value) for key, value in found.items()}
    except (psycopg.Error, UnicodeError) as error:
        problem = str(error)
    # Raised out here, since libpq's complaint can quote the URL. Even an unknown key could be the
    # rest of a password that has a bare "&" or "?".
    unknown = re.search(r'invalid URI query parameter: "(\w+)"', problem)
    if unknown and not re.search(r"\?.*(password|secret|@)", unquote(rest)):
        raise _unknown_key(unknown[1])
    raise StoreError(_MALFORMED)


def _our_keys(rest: str) -> dict[str, str]:
    ours = {}
    for key, value in _OUR_PAIR.findall(rest):
        if key not in _OUR_KEYS:
            raise _unknown_key(key)
        if key in ours:
            raise StoreError(f"the PostgreSQL URL gives {key} twice")
        ours[key] = unquote(value)
    return ours


def _unknown_key(key: str) -> StoreError:
    return StoreError(
        f"the PostgreSQL URL has an unknown key {key!r}; "
        f"it takes libpq's keys, and {', '.join(_OUR_KEYS)}"
    )


def _shown(given: dict[str, str], ours: dict[str, str]) -> str:
    """A URL of only those parts that say where the store is."""
    query = {key: given[key] for key in ("hostaddr", "service", "sslmode") if key in given} | ours
    host, port = given.get("host", ""), given.get("port", "")
    if not re.fullmatch(r"[\w.-]*", host):
        # A socket's folder, an IPv6 address, or several hosts.
        query, host, port = {"host": host, "port": port} | query, "", ""
    url = f"postgresql://{host}{port and ':'}{port}/{quote(given.get('dbname', ''))}"
    pairs = "&".join(f"{key}={quote(value, '/:,')}" for key, value in query.items() if value)
    return f"{url}?{pairs}" if pairs else url


def _schema(name: str) -> str:
    # The server would cut a longer name short, and two stores could then be one.
    if not name.isprintable() or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise StoreError(f"aion_schema must be 1 to {_MAX_NAME_BYTES} bytes of printable text")
    if name.startswith("pg_") or name == "$user":
        raise StoreError(f"aion_schema cannot be {name!r}, which PostgreSQL reserves")
    return name


def _shard_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= MAX_SHARDS:
        raise StoreError(f"aion_shards must be a whole number from 1 to {MAX_SHARDS}")
    return int(text)


def _lease_seconds(text: str) -> float:
    with contextlib.suppress(InvalidValue):
        seconds = to_seconds(float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else text)
        if _MIN_LEASE_SECONDS <= seconds <= _MAX_LEASE_SECONDS:
            return seconds
    raise StoreError("aion_lease must be a duration from 100ms to 1h, such as 10s")
