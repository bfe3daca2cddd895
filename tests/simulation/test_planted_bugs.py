"""The seeds catch the bugs that are planted in each feature."""

import pytest

from tests.simulation import (
    bulk,
    encryption,
    full_streams,
    hosts,
    interceptors,
    queue_checks,
    sabotage,
    serving,
    transactions,
    workers,
    world,
)
from tests.simulation.attempts import Attempts
from tests.simulation.configured import Configured
from tests.simulation.encryption import has_encryption
from tests.simulation.forks import Forks
from tests.simulation.interceptors import has_interceptors
from tests.simulation.queues import has_queues, has_workers
from tests.simulation.retention import Retention
from tests.simulation.retries import Retries
from tests.simulation.schedules import Schedules
from tests.simulation.seeds import failures_from, is_clustered, outcomes_of, scenario_of
from tests.simulation.starts import Starts
from tests.simulation.streams import has_streams
from tests.simulation.transactions import Transactions
from tests.simulation.versions import Versions

ITEMS = "a result comes with its items"


def has_programs(seed):
    return scenario_of(seed) is None


@pytest.mark.parametrize(
    ("scenario", "break_engine", "check"),
    [
        (Schedules, sabotage.let_scheduled_runs_overlap, "overlap is kept to"),
        (Schedules, sabotage.tick_through_a_pause, "no tick of a pause is run"),
        (Schedules, sabotage.make_up_every_other_tick, "no tick is lost"),
        (Retention, sabotage.expire_runs_at_once, "a run is kept for its retention"),
        (Retention, sabotage.leave_the_attributes_of_deleted_runs, "a deleted run leaves nothing"),
        (Versions, sabotage.ignore_routes, "new runs take the routed version"),
        (Versions, sabotage.unload_a_version_in_use, "a version in use stays loaded"),
        (Versions, sabotage.leave_runs_stalled_after_a_deploy, "a run goes on with code that fits"),
        (Retries, sabotage.retry_from_the_beginning, "an inherited step is not run again"),
        (Retries, sabotage.retry_no_child, "every run ends"),
        (Attempts, sabotage.hear_no_heartbeat, "an attempt fails only with cause"),
        (Attempts, sabotage.forget_heartbeat_details, "the latest heartbeat is kept"),
        (Attempts, sabotage.cancel_no_task, "an unwanted body is stopped"),
        (Attempts, sabotage.kill_no_worker_process, "an unwanted body is stopped"),
        (Attempts, sabotage.undo_without_waiting, "an undo waits for bodies to stop"),
        (Configured, sabotage.run_the_trees_on_every_engine, "a tree runs in one engine"),
        (
            Configured,
            sabotage.cancel_the_runs_of_a_tree_that_moves,
            "a tree that moves leaves its runs open",
        ),
        (
            Configured,
            sabotage.keep_schedules_that_the_file_has_dropped,
            "schedules are as the file says",
        ),
        (Forks, sabotage.keep_the_originals_identity_in_a_fork, "no unexpected error"),
        (Forks, sabotage.make_a_repeated_fork_again, "every run ends"),
        (Forks, sabotage.share_every_step_with_a_fork, "no unexpected error"),
        (Starts, sabotage.start_no_kept_run, "every caller is answered"),
        (Starts, sabotage.expire_no_held_signal, "nothing stays kept"),
        (Starts, sabotage.put_off_no_debounced_start, "the last arguments win"),
        (bulk.Bulk, sabotage.check_no_listed_run_again, bulk.OTHERS),
        (bulk.Bulk, sabotage.signal_many_without_the_key, bulk.ONCE),
        (bulk.Bulk, sabotage.retry_many_as_of_now, bulk.ONCE),
        (full_streams.FullStreams, sabotage.let_streams_grow, full_streams.LIMIT),
        (serving.Serving, sabotage.cancel_no_body_in_a_worker, serving.TOLD),
        (serving.Serving, sabotage.take_work_without_room, serving.ROOM),
        (serving.Serving, sabotage.take_a_lost_report_for_heard, serving.OWN),
        (Transactions, sabotage.keep_no_receipt, transactions.MESSAGES),
        (Transactions, sabotage.repeat_a_committed_transaction, transactions.WRITES),
        (Transactions, sabotage.sweep_the_steps_of_open_runs, transactions.KEPT),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, scenario, break_engine, check):
    break_engine(monkeypatch)
    assert check in (each.failure[0] for each in outcomes_of(scenario, 300) if each.failure)


@pytest.mark.parametrize(
    ("is_chosen", "break_engine", "check", "first"),
    [
        (has_programs, sabotage.halve_asyncios_delays, "no deadline comes early", 39),
        (
            has_programs,
            sabotage.drop_the_value_of_a_promise,
            "nothing leaves before its commit",
            71,
        ),
        (
            has_programs,
            sabotage.give_a_step_an_earlier_closure,
            "nothing leaves before its commit",
            113,
        ),
        (has_programs, sabotage.overtake_a_validator, "messages keep their order", 14),
        (has_programs, sabotage.tell_no_monitor, "links and monitors follow a run", 0),
        (has_programs, sabotage.cancel_no_linked_run, "links and monitors follow a run", 49),
        (has_programs, sabotage.restart_no_supervised_run, "every exit is counted once", 66),
        (has_programs, sabotage.give_children_no_headers, "headers follow a run", 0),
        (has_streams, sabotage.take_back_no_attempt, ITEMS, 0),
        (has_streams, sabotage.trust_a_failed_commit, ITEMS, 123),
        (has_streams, sabotage.wake_no_reader, "a reader is woken", 0),
        (has_queues, sabotage.forget_places_at_a_load, queue_checks.LEAKS, 147),
        (has_queues, sabotage.let_one_more_in, queue_checks.LIMITS, 0),
        (has_queues, sabotage.keep_a_dead_nodes_places, queue_checks.LEAKS, 72),
        (has_queues, sabotage.serve_a_lane_until_it_is_empty, queue_checks.TURNS, 147),
        (has_workers, sabotage.take_a_late_report_for_the_next_attempt, workers.LATE, 162),
        (has_workers, sabotage.store_a_repeated_write_again, ITEMS, 847),
        (is_clustered, sabotage.trust_a_lease_for_ever, hosts.LEASES, 34),
        (is_clustered, sabotage.count_on_the_long_lease, hosts.LEASES, 55),
        (has_encryption, sabotage.post_plain_messages, encryption.SEALED, 0),
        (has_encryption, sabotage.shut_out_no_writer_without_keys, encryption.SEALED, 103),
        (has_encryption, sabotage.seal_with_the_oldest_key, encryption.FIRST_KEY, 0),
        (
            has_interceptors,
            sabotage.tell_interceptors_before_commits,
            "nothing leaves before its commit",
            0,
        ),
        (has_interceptors, sabotage.tell_of_one_end_in_each_commit, interceptors.TOLD, 0),
        (has_interceptors, sabotage.let_an_interceptor_fail_a_body, "no unexpected error", 0),
        (has_interceptors, sabotage.let_interceptors_replace_headers, "headers follow a run", 0),
    ],
)
def test_a_bug_is_caught_in_any_world(monkeypatch, is_chosen, break_engine, check, first):
    # A broken engine may never come to rest.
    monkeypatch.setattr(world, "_MOST_TICKS", 10_000)
    break_engine(monkeypatch)
    assert check in failures_from(first, is_chosen)
