"""Settling promises."""

from __future__ import annotations

from aion_actors.client.verbs import AsyncVerbs
from aion_actors.model.tokens import Token
from aion_actors.operations.forms import Json, SettledPromise
from aion_actors.operations.json_values import from_json


class Promises:
    """A token is a secret, so no answer and no error repeats it."""

    def __init__(self, verbs: AsyncVerbs) -> None:
        self._verbs = verbs

    async def resolve(self, token: str, value: Json = None) -> SettledPromise:
        await self._verbs.resolve(token, from_json(value))
        return SettledPromise(Token.read(token).workflow_id)

    async def reject(self, token: str, message: str) -> SettledPromise:
        await self._verbs.reject(token, message)
        return SettledPromise(Token.read(token).workflow_id)
