import pytest

from tests.nif.bench import Bench


@pytest.fixture
def bench():
    bench = Bench()
    yield bench
    bench.ctx.close()


@pytest.fixture
def ctx(bench):
    return bench.ctx
