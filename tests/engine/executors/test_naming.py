import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.testing import VirtualEngine
from tests.engine.executors.common import calling
from tests.engine.helpers import double, running
from tests.engine.test_config import project_fixture  # noqa: F401
from tests.support import wait_for_event

PROCESSES = 'factory = "concurrent.futures:ProcessPoolExecutor"'
THREADS = 'factory = "concurrent.futures:ThreadPoolExecutor"'


@pytest.mark.parametrize("concurrency", [None, 1])
def test_an_unknown_executor_stalls_its_runs_until_an_engine_has_it(open_engine, concurrency):
    workflow = running(double.options(executor="gpu", concurrency=concurrency), 2)
    engine = open_engine(workflow)
    for id in "ab":
        run = engine.start("single", id=id)
        assert "executor 'gpu'" in wait_for_event(run, events.WorkflowStalled).reason
    run.retry()
    wait_for_event(run, events.WorkflowStalled, 2)
    with ThreadPoolExecutor(1) as pool:
        engine = open_engine(workflow, executors={"gpu": pool})
        for id in "ab":
            wait_for_event(engine.get(id), events.WorkflowCompleted)
            assert engine.get(id).result() == 4


def test_without_ray_the_extra_is_named(project):
    project.write('[executors.gpu]\ntype = "ray"')
    program = """if True:
        import sys
        import aion_actors as aion
        from tests.engine.helpers import double, running
        from tests.support import wait_for_event
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        with aion.Engine(":memory:", [running(double.options(executor="ray"), 2)]) as engine:
            print(wait_for_event(engine.start("single"), aion.events.WorkflowStalled).reason)
        try:
            aion.Engine.from_config(sys.argv[1])
        except aion.ConfigError as error:
            print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", program, project.file], text=True)
    assert output.count("pip install 'aion-actors[ray]'") == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_gpu": 1}, "no 'num_gpu'; did you mean 'num_gpus'"),
        ({"max_retries": 1}, "use the activity's retry"),
        ({"num_cpus": -1}, "num_cpus must be a number"),
        ({"memory": "1GB"}, "memory must be a number"),
        ({"resources": {"GPU": 1}}, "use num_gpus"),
        ({"resources": {"disk": True}}, "disk"),
        ({"scheduling_strategy": "spred"}, "did you mean 'spread'"),
        ([1], "must be a dict"),
    ],
)
def test_a_bad_executor_option_is_refused_by_name(options, words):
    with pytest.raises(aion.InvalidValue, match=words):
        double.options(executor="ray", executor_options=options)


def test_only_executors_with_names_of_their_own_are_taken(threads):
    for bad in ([threads], {"gpu": ThreadPoolExecutor}, {"Thread": threads}, {1: threads}):
        with pytest.raises(aion.InvalidValue, match="executor"):
            aion.Engine(":memory:", executors=bad)


def test_the_file_makes_an_executor_and_moves_an_activity_to_it(project):
    config = f"""
        [executors.io]
        {THREADS}
        options = {{ thread_name_prefix = "made" }}
        [activities.slow]
        executor = "io"
    """
    engine = project.open(config, "release.set()")
    engine.start("call", "slow").result()
    engine.close()
    (thread,) = project.app.log
    assert (thread.name, thread.is_alive()) == ("made_0", False)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('[activities.slow]\nexecutor = "gpu"', r"slow.executor: there is no \[executors.gpu\]"),
        ("[activities.slow]\nexecutor_options = { num_gpu = 1 }", "num_gpu: unknown key"),
        ("[executors.a]", "needs either"),
        (f'[executors.a]\ntype = "ray"\n{THREADS}', "needs either"),
        ('[executors.a]\ntype = "dask"', "a.type"),
        (f"[executors.process]\n{THREADS}", "engine's own"),
        (f'[executors.a]\n{THREADS}\naddress = "local"', "a.address: is only for"),
        (f"[executors.a]\n{PROCESSES}\noptions = {{ size = 1 }}", "a.options: .*'size'"),
        (f"[executors.a]\n{THREADS}\noptions = {{ max_workers = 0 }}", "a.factory: failed"),
        ('[executors.a]\nfactory = "APP:log"', "must name a class or a function"),
        ('[executors.a]\nfactory = "builtins:dict"', "must return a concurrent"),
        ('[executors.ray]\noptions = { num_cpus = "2" }', "options.num_cpus"),
        ("[executors.ray.init.runtime_env]\nworking_dir = 1", "runtime_env.working_dir"),
        ('[executors.ray]\naddress = "ray://127.0.0.1:1"', "Ray Client"),
        (
            '[executors.ray]\naddress = "local"\n[executors.b]\ntype = "ray"\naddress = "auto"',
            "b.address: differs",
        ),
    ],
)
def test_a_bad_table_is_refused_before_anything_starts(project, config, words):
    with pytest.raises(aion.ConfigError, match=words):
        project.open(config)
    assert not (project.folder / "data").exists()


@pytest.mark.parametrize("executor", ["ray", "gpu"])
def test_a_virtual_engine_runs_the_activity_itself(executor):
    with VirtualEngine([calling(executor, executor_options={"num_gpus": 8})]) as engine:
        assert engine.start("call", "whoami").result()[0] == os.getpid()


def test_a_virtual_engine_makes_none_of_the_files_executors(project):
    config = '[executors.a]\nfactory = "APP:bare"\n[activities.slow]\nexecutor = "a"'
    project.write(config, "release.set()")
    with VirtualEngine.from_config(project.file) as engine:
        assert engine.start("call", "slow").result() is None
