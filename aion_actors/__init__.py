"""Durable workflows on a BEAM-style actor runtime."""

from aion_actors import events
from aion_actors.engine.engine import Engine
from aion_actors.engine.run import AsyncRun, Run
from aion_actors.model.errors import (
    ActivityFailed,
    AionError,
    BusError,
    BusFull,
    Cancelled,
    ChildFailed,
    ChildStartError,
    Closed,
    ConfigError,
    Deadlock,
    Exit,
    Failure,
    ForeignAwait,
    IdConflict,
    InvalidValue,
    MailboxFull,
    NameTaken,
    NonDeterminism,
    NotRunning,
    ProcessExited,
    QueryFailed,
    StoreDamaged,
    StoreError,
    TooManySignals,
    UnknownName,
    UnknownQuery,
    WorkflowCrashed,
    WorkflowFailed,
    WorkflowNotFound,
    WorkflowStalled,
)
from aion_actors.model.status import Status
from aion_actors.runtime.bus import Ack, EventBus
from aion_actors.runtime.bus_queue import BusEvent
from aion_actors.runtime.clock import Clock, ManualClock
from aion_actors.runtime.messages import Call, Cast, Down, Exited
from aion_actors.runtime.process import Process
from aion_actors.runtime.runtime import ProcessInfo
from aion_actors.runtime.server import Server
from aion_actors.runtime.state import Pid, Ref
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.tree import Runtime, Tree
from aion_actors.workflow.activity import Activity, activity
from aion_actors.workflow.context import Context
from aion_actors.workflow.current import ActivityContext, current_activity
from aion_actors.workflow.definition import Workflow, query, workflow
from aion_actors.workflow.handles import ChildHandle, Handle
from aion_actors.workflow.retry import Retry

__all__ = [
    "Ack",
    "Activity",
    "ActivityContext",
    "ActivityFailed",
    "AionError",
    "AsyncRun",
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
    "Clock",
    "Closed",
    "ConfigError",
    "Context",
    "Deadlock",
    "Down",
    "Engine",
    "EventBus",
    "Exit",
    "Exited",
    "Failure",
    "ForeignAwait",
    "Handle",
    "IdConflict",
    "InvalidValue",
    "MailboxFull",
    "ManualClock",
    "NameTaken",
    "NonDeterminism",
    "NotRunning",
    "Pid",
    "Process",
    "ProcessExited",
    "ProcessInfo",
    "QueryFailed",
    "Ref",
    "Retry",
    "Run",
    "Runtime",
    "Server",
    "Status",
    "StoreDamaged",
    "StoreError",
    "Supervisor",
    "TooManySignals",
    "Tree",
    "UnknownName",
    "UnknownQuery",
    "Workflow",
    "WorkflowCrashed",
    "WorkflowFailed",
    "WorkflowNotFound",
    "WorkflowStalled",
    "activity",
    "current_activity",
    "events",
    "query",
    "workflow",
]
