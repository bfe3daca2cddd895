"""A promise's token: which step of which workflow it is, and proof that the run gave it out."""

from __future__ import annotations

import base64
import re
from hashlib import blake2b
from typing import NamedTuple

from aion_actors.model.errors import InvalidValue, PromiseNotFound
from aion_actors.model.limits import check_name

_FORM = re.compile(r"([0-9a-f]{32})\.([0-9]{1,9})-([0-9]{1,12})\.([A-Za-z0-9_-]{1,600})")


class Token(NamedTuple):
    """Its text is safe in a URL and as a command's argument."""

    proof: str
    ordinal: int
    retry_seq: int
    workflow_id: str

    @classmethod
    def of(cls, workflow_id: str, seed: bytes, ordinal: int, retry_seq: int) -> Token:
        place = b"%d-%d" % (ordinal, retry_seq)
        proof = blake2b(place, key=seed, person=b"promise", digest_size=16).hexdigest()
        return cls(proof, ordinal, retry_seq, workflow_id)

    @classmethod
    def read(cls, text: object) -> Token:
        if not isinstance(text, str):
            raise InvalidValue(f"a promise's token is a str, not {type(text).__name__}")
        if found := _FORM.fullmatch(text.strip()):
            try:
                workflow_id = base64.urlsafe_b64decode(found[4] + "==").decode()
                check_name(workflow_id, "workflow id")
                return cls(found[1], int(found[2]), int(found[3]), workflow_id)
            except ValueError:
                pass
        raise PromiseNotFound("that is not a promise's token; it may have been cut short")

    def __str__(self) -> str:
        encoded = base64.urlsafe_b64encode(self.workflow_id.encode()).decode().rstrip("=")
        return f"{self.proof}.{self.ordinal}-{self.retry_seq}.{encoded}"
