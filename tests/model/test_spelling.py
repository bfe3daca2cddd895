from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

import aion_actors as aion
from aion_actors.model.codec import encode
from aion_actors.model.shapes import reader

ID = "0192f0c1-7a2b-7c3d-8e4f-5a6b7c8d9e0f"


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (UUID, ID.upper(), UUID(ID)),
        (Decimal, "12.50", Decimal("12.50")),
        (Decimal, 12, Decimal(12)),
        (date, "2030-01-31", date(2030, 1, 31)),
        (time, "12:30", time(12, 30)),
        (datetime, "2030-01-31T12:00:00.5Z", datetime(2030, 1, 31, 12, 0, 0, 500_000, UTC)),
        (Path, "in/a.csv", Path("in/a.csv")),
        (set[int], [2, 1], {1, 2}),
        (frozenset[UUID], [ID], frozenset([UUID(ID)])),
        (dict[int, str], {"-1": "a"}, {-1: "a"}),
        (dict[UUID, int], {ID: 1}, {UUID(ID): 1}),
        (UUID | str, ID, ID),
        (date | datetime, "2030-01-31", date(2030, 1, 31)),
        (list[int] | set[int], [1], [1]),
    ],
)
def test_an_annotation_reads_what_json_can_only_spell(annotation, given, expected):
    assert repr(reader(annotation)(encode(given))) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "given", "problem"),
    [
        (UUID, "1234", "should be UUID"),
        (Decimal, 0.1, 'write "0.1" in quotes'),
        (Decimal, True, "should be Decimal"),
        (Decimal, " 1", "should be Decimal"),
        (date, "2030-02-30", "should be date"),
        (date, "2030-01-31T12:00", "should be date"),
        (datetime, "2030-01-31", "should be datetime"),
        (datetime, "2030-01-31T12:00:00.1234567", "should be datetime"),
        (Path, "", "should be Path"),
        (int, "1", "should be int"),
        (set[int], [1, 1], "has an item twice"),
        (set, [[1]], "cannot be in a set"),
        (dict[int, int], {"01": 1}, "should be int"),
        (dict[int, int], {"1": 1, 1: 2}, "should be int"),
    ],
)
def test_nothing_is_read_with_loss(annotation, given, problem):
    with pytest.raises(aion.InvalidValue, match=problem):
        reader(annotation)(encode(given))
