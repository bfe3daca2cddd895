import subprocess
import sys

import pytest

from tests.faults import past_limits


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize("case", past_limits.CASES)
def test_input_past_a_limit_is_refused_under_a_memory_cap(case, store_path):
    command = [sys.executable, past_limits.__file__, case, store_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "still working\n", done.stderr[-3000:]
    assert "MemoryError" not in done.stderr
