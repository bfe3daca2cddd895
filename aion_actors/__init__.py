"""Durable workflows on a BEAM-style actor runtime.

A public name is imported when it is first used, so a program loads only the parts that it needs.
"""

import importlib
import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError(
        "aion-actors needs a POSIX system, such as Linux or macOS. On Windows, run it in WSL "
        "(the Windows Subsystem for Linux)"
    )

# The names that each module gives to this one.
_NAMES_IN = {
    "client.blocking_run": "Run",
    "client.bulk": "BulkResult",
    "client.describe": "Description Wait",
    "client.entities": "AsyncEntityHandle EntityHandle",
    "client.run": "AsyncRun",
    "client.stream_reader": "StreamItem StreamReader StreamReset",
    "engine.client": "Client",
    "engine.engine": "Engine",
    "engine.worker": "Worker",
    "history.forking": "ForkedFrom",
    "history.search": "Contains Range",
    "history.suggested_retry": "SuggestedRetry",
    "history.unhandled": "Unhandled",
    "model.cancellation": "Cancelled",
    "model.errors": (
        "ActivityFailed AionError BusError BusFull ChildFailed ChildStartError Closed "
        "CommitInDoubt ConfigError Deadlock Exit Failure ForeignAwait IdConflict InvalidValue "
        "MailboxFull NameTaken NifError NoEngine NonDeterminism NotRunning ProcessExited "
        "QueryFailed RetryAfter RetryRefused ScheduleNotFound StillRunning StoreDamaged StoreError "
        "ForkRefused PromiseClosed PromiseNotFound "
        "SupervisorGaveUp TooManySignals UndoFailed UnknownName UnknownQuery UnknownUpdate "
        "EncryptionKeyError WorkflowCrashed WorkflowFailed WorkflowNotFound WorkflowStalled"
    ),
    "model.other_types": "register_type",
    "model.queues": "Queue",
    "model.status": "Status",
    "model.value_format": "Secret",
    "nif.custom": "ProcessContext Signal",
    "nif.outcomes": "Outcome",
    "protocol.queues": "QueueInfo WorkerInfo",
    "protocol.schedules": "ScheduleInfo",
    "protocol.subscriptions": "Lagged Subscription",
    "runtime.bus": "Ack EventBus",
    "runtime.bus_queue": "BusEvent",
    "runtime.clock": "Clock ManualClock",
    "runtime.messages": "Call Cast Down Exited",
    "runtime.process": "Process",
    "runtime.runtime": "ProcessInfo",
    "runtime.server": "Server",
    "runtime.state": "Pid Ref",
    "stores.keyring": "generate_key",
    "stores.opening": "rekey_store verify_store",
    "supervision.specs": "Child Supervisor",
    "supervision.tree": "Runtime Tree",
    "transfer.migrating": "Migration migrate_store",
    "workflow.activity": "Activity activity remote_activity",
    "workflow.context": "Context",
    "workflow.current": "ActivityContext current_activity",
    "workflow.definition": "Workflow query update workflow",
    "workflow.entity": "Entity",
    "workflow.interceptor": "Interceptor RunEnd",
    "workflow.stream_writer": "StreamWriter",
    "workflow.execution": "current_context",
    "workflow.handles": "ChildHandle Handle Promise",
    "workflow.machine_handlers": "ANY_STATE ENTER STATE_TIMEOUT on",
    "workflow.retry": "Retry",
    "workflow.state_machine": "Next StateMachine Stop",
}
_HOME_OF = {name: module for module, names in _NAMES_IN.items() for name in names.split()}

if TYPE_CHECKING:
    from aion_actors import events
    from aion_actors.client.blocking_run import Run
    from aion_actors.client.bulk import BulkResult
    from aion_actors.client.describe import Description, Wait
    from aion_actors.client.entities import AsyncEntityHandle, EntityHandle
    from aion_actors.client.run import AsyncRun
    from aion_actors.client.stream_reader import StreamItem, StreamReader, StreamReset
    from aion_actors.engine.client import Client
    from aion_actors.engine.engine import Engine
    from aion_actors.engine.worker import Worker
    from aion_actors.history.forking import ForkedFrom
    from aion_actors.history.search import Contains, Range
    from aion_actors.history.suggested_retry import SuggestedRetry
    from aion_actors.history.unhandled import Unhandled
    from aion_actors.model.cancellation import Cancelled
    from aion_actors.model.errors import (
        ActivityFailed,
        AionError,
        BusError,
        BusFull,
        ChildFailed,
        ChildStartError,
        Closed,
        CommitInDoubt,
        ConfigError,
        Deadlock,
        EncryptionKeyError,
        Exit,
        Failure,
        ForeignAwait,
        ForkRefused,
        IdConflict,
        InvalidValue,
        MailboxFull,
        NameTaken,
        NifError,
        NoEngine,
        NonDeterminism,
        NotRunning,
        ProcessExited,
        PromiseClosed,
        PromiseNotFound,
        QueryFailed,
        RetryAfter,
        RetryRefused,
        ScheduleNotFound,
        StillRunning,
        StoreDamaged,
        StoreError,
        SupervisorGaveUp,
        TooManySignals,
        UndoFailed,
        UnknownName,
        UnknownQuery,
        UnknownUpdate,
        WorkflowCrashed,
        WorkflowFailed,
        WorkflowNotFound,
        WorkflowStalled,
    )
    from aion_actors.model.other_types import register_type
    from aion_actors.model.queues import Queue
    from aion_actors.model.status import Status
    from aion_actors.model.value_format import Secret
    from aion_actors.nif.custom import ProcessContext, Signal
    from aion_actors.nif.outcomes import Outcome
    from aion_actors.protocol.queues import QueueInfo, WorkerInfo
    from aion_actors.protocol.schedules import ScheduleInfo
    from aion_actors.protocol.subscriptions import Lagged, Subscription
    from aion_actors.runtime.bus import Ack, EventBus
    from aion_actors.runtime.bus_queue import BusEvent
    from aion_actors.runtime.clock import Clock, ManualClock
    from aion_actors.runtime.messages import Call, Cast, Down, Exited
    from aion_actors.runtime.process import Process
    from aion_actors.runtime.runtime import ProcessInfo
    from aion_actors.runtime.server import Server
    from aion_actors.runtime.state import Pid, Ref
    from aion_actors.stores.keyring import generate_key
    from aion_actors.stores.opening import rekey_store, verify_store
    from aion_actors.supervision.specs import Child, Supervisor
    from aion_actors.supervision.tree import Runtime, Tree
    from aion_actors.transfer.migrating import Migration, migrate_store
    from aion_actors.workflow.activity import Activity, activity, remote_activity
    from aion_actors.workflow.context import Context
    from aion_actors.workflow.current import ActivityContext, current_activity
    from aion_actors.workflow.definition import Workflow, query, update, workflow
    from aion_actors.workflow.entity import Entity
    from aion_actors.workflow.execution import current_context
    from aion_actors.workflow.handles import ChildHandle, Handle, Promise
    from aion_actors.workflow.interceptor import Interceptor, RunEnd
    from aion_actors.workflow.machine_handlers import ANY_STATE, ENTER, STATE_TIMEOUT, on
    from aion_actors.workflow.retry import Retry
    from aion_actors.workflow.state_machine import Next, StateMachine, Stop
    from aion_actors.workflow.stream_writer import StreamWriter
else:
    # Python binds a subpackage to its name here when it is first imported, and never again. So we
    # import this one, which is empty, and free its name for the decorator.
    importlib.import_module("aion_actors.workflow")
    del globals()["workflow"]

    def __getattr__(name: str) -> object:
        if name == "events":
            return importlib.import_module("aion_actors.events")
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"aion_actors.{_HOME_OF[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ANY_STATE",
    "ENTER",
    "STATE_TIMEOUT",
    "Ack",
    "Activity",
    "ActivityContext",
    "ActivityFailed",
    "AionError",
    "AsyncEntityHandle",
    "AsyncRun",
    "BulkResult",
    "BusError",
    "BusEvent",
    "BusFull",
    "Call",
    "Cancelled",
    "Cast",
    "Child",
    "ChildFailed",
    "ChildHandle",
    "ChildStartError",
    "Client",
    "Clock",
    "Closed",
    "CommitInDoubt",
    "ConfigError",
    "Contains",
    "Context",
    "Deadlock",
    "Description",
    "Down",
    "EncryptionKeyError",
    "Engine",
    "Entity",
    "EntityHandle",
    "EventBus",
    "Exit",
    "Exited",
    "Failure",
    "ForeignAwait",
    "ForkRefused",
    "ForkedFrom",
    "Handle",
    "IdConflict",
    "Interceptor",
    "InvalidValue",
    "Lagged",
    "MailboxFull",
    "ManualClock",
    "Migration",
    "NameTaken",
    "Next",
    "NifError",
    "NoEngine",
    "NonDeterminism",
    "NotRunning",
    "Outcome",
    "Pid",
    "Process",
    "ProcessContext",
    "ProcessExited",
    "ProcessInfo",
    "Promise",
    "PromiseClosed",
    "PromiseNotFound",
    "QueryFailed",
    "Queue",
    "QueueInfo",
    "Range",
    "Ref",
    "Retry",
    "RetryAfter",
    "RetryRefused",
    "Run",
    "RunEnd",
    "Runtime",
    "ScheduleInfo",
    "ScheduleNotFound",
    "Secret",
    "Server",
    "Signal",
    "StateMachine",
    "Status",
    "StillRunning",
    "Stop",
    "StoreDamaged",
    "StoreError",
    "StreamItem",
    "StreamReader",
    "StreamReset",
    "StreamWriter",
    "Subscription",
    "SuggestedRetry",
    "Supervisor",
    "SupervisorGaveUp",
    "TooManySignals",
    "Tree",
    "UndoFailed",
    "Unhandled",
    "UnknownName",
    "UnknownQuery",
    "UnknownUpdate",
    "Wait",
    "Worker",
    "WorkerInfo",
    "Workflow",
    "WorkflowCrashed",
    "WorkflowFailed",
    "WorkflowNotFound",
    "WorkflowStalled",
    "activity",
    "current_activity",
    "current_context",
    "events",
    "generate_key",
    "migrate_store",
    "on",
    "query",
    "register_type",
    "rekey_store",
    "remote_activity",
    "update",
    "verify_store",
    "workflow",
]
