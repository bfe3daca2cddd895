"""The mailbox workloads with a pykka actor, and so a thread, for each process."""

from __future__ import annotations

import time
from queue import SimpleQueue
from typing import Any

import pykka

from aion_actors.bench.job import (
    RING,
    SENDERS,
    THREADS,
    Figures,
    Job,
    Stopwatch,
    check,
    memory_kib,
    percentiles,
    send_from_threads,
    total_below,
)

Results = SimpleQueue[Any]


class Actor(pykka.ThreadingActor):
    use_daemon_thread = True


class Adder(Actor):
    def __init__(self, count: int, done: Results) -> None:
        super().__init__()
        self.left, self.total, self.done = count, 0, done

    def on_receive(self, message: int) -> None:
        self.total += message
        self.left -= 1
        if not self.left:
            self.done.put(self.total)


class Successor(Actor):
    def on_receive(self, message: int) -> int:
        return message + 1


class Relay(Actor):
    """Passes a count on, plus one, until it reaches `last`."""

    def __init__(self, last: int, done: Results) -> None:
        super().__init__()
        self.last, self.done = last, done

    def on_receive(self, message: Any) -> None:
        if type(message) is not int:
            self.onward = message
        elif message == self.last:
            self.done.put((message, self.actor_ref))
        else:
            self.onward.tell(message + 1)


class Sender(Actor):
    def on_receive(self, message: tuple[pykka.ActorRef[Any], range]) -> None:
        sink, numbers = message
        for number in numbers:
            sink.tell(number)
        self.stop()


def one_way(job: Job) -> Figures:
    sink, watch = Adder.start(job.size, done := Results()), Stopwatch()
    for number in range(job.size):
        sink.tell(number)
    check(done.get(), total_below(job.size))
    return watch.rate(job.size)


def _laps_per_second(members: int, laps: int) -> float:
    done = Results()
    relays = [Relay.start(members * laps, done) for _ in range(members)]
    for index, relay in enumerate(relays):
        relays[index - 1].ask(relay)
    watch = Stopwatch()
    relays[0].tell(1)
    check(done.get(), (members * laps, relays[-1]))
    return laps / watch.seconds()


def ping_pong(job: Job) -> Figures:
    return {"rate": _laps_per_second(2, job.size)}


def ring(job: Job) -> Figures:
    return {"rate": _laps_per_second(RING, max(1, job.size // RING)) * RING}


def spawn(job: Job) -> Figures:
    sink, watch = Adder.start(job.size, done := Results()), Stopwatch()
    for number in range(job.size):
        Sender.start().tell((sink, range(number, number + 1)))
    check(done.get(), total_below(job.size))
    return watch.rate(job.size)


def idle_processes(job: Job) -> Figures:
    before = memory_kib()
    actors = [Successor.start() for _ in range(job.size)]
    kib = (memory_kib() - before) / job.size
    check([actor.ask(0) for actor in actors], [1] * job.size)
    return {"kib": kib}


def fan_in(job: Job) -> Figures:
    each = max(1, job.size // SENDERS)
    sink, watch = Adder.start(each * SENDERS, done := Results()), Stopwatch()
    for _ in range(SENDERS):
        Sender.start().tell((sink, range(each)))
    check(done.get(), total_below(each) * SENDERS)
    return watch.rate(each * SENDERS)


def call(job: Job) -> Figures:
    server, seconds = Successor.start(), []
    for number in range(job.size):
        began = time.perf_counter()
        answer = server.ask(number)
        seconds.append(time.perf_counter() - began)
        check(answer, number + 1)
    return percentiles(seconds)


def from_threads(job: Job) -> Figures:
    each = max(1, job.size // THREADS)
    sink, watch = Adder.start(each * THREADS, done := Results()), Stopwatch()
    send_from_threads(sink.tell, each)
    check(done.get(), total_below(each) * THREADS)
    return watch.rate(each * THREADS)
