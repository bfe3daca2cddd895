import subprocess
import sys


def test_an_import_on_windows_names_wsl():
    script = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import aion_actors"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ImportError: aion-actors needs a POSIX system")
    assert "WSL" in error
