import pytest

from tests.power.recording import build_shim, why_unavailable
from tests.support import require


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    require("gcc", why_unavailable())
    return build_shim(tmp_path_factory.mktemp("shim"))
