"""An operator copies the command that `aion describe` offers."""

import json
import re
import shlex

from tests.cli.support import output_of
from tests.engine.test_describe import done, stall_and_deploy_the_fix


def test_the_offered_command_frees_the_run(tmp_path, store_path, open_engine):
    (tmp_path / "aion.toml").write_text(f"store = {json.dumps(str(store_path))}\n")
    run = stall_and_deploy_the_fix(open_engine, "-my order")
    told = output_of("describe", "--", run.id, cwd=tmp_path)
    assert re.search(r"repeats +activity 'unlock' \(event 5\)", told)
    [words] = re.findall(r"`aion (retry .*?)`", told)
    output_of(*shlex.split(words), cwd=tmp_path)
    run.result()
    assert done == ["charge", "unlock", "ship", "unlock"]
