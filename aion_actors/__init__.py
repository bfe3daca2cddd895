"""Durable workflows on a BEAM-style actor runtime."""

from aion_actors import events
from aion_actors.engine.engine import Engine
from aion_actors.engine.run import AsyncRun, Run
from aion_actors.model.errors import (
    ActivityFailed,
    AionError,
    Cancelled,
    ChildFailed,
    Closed,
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
    WorkflowFailed,
    WorkflowNotFound,
    WorkflowStalled,
)
from aion_actors.model.status import Status
from aion_actors.runtime.clock import Clock, ManualClock
from aion_actors.runtime.messages import Call, Cast, Down, Exited
from aion_actors.runtime.process import Process
from aion_actors.runtime.runtime import ProcessInfo, Runtime
from aion_actors.runtime.server import Server
from aion_actors.runtime.state import Pid, Ref
from aion_actors.workflow.activity import Activity, activity
from aion_actors.workflow.context import Context
from aion_actors.workflow.current import ActivityContext, current_activity
from aion_actors.workflow.definition import Workflow, query, workflow
from aion_actors.workflow.handles import ChildHandle, Handle
from aion_actors.workflow.retry import Retry

__all__ = [
    "Activity",
    "ActivityContext",
    "ActivityFailed",
    "AionError",
    "AsyncRun",
    "Call",
    "Cancelled",
    "Cast",
    "ChildFailed",
    "ChildHandle",
    "Clock",
    "Closed",
    "Context",
    "Deadlock",
    "Down",
    "Engine",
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
    "TooManySignals",
    "UnknownName",
    "UnknownQuery",
    "Workflow",
    "WorkflowFailed",
    "WorkflowNotFound",
    "WorkflowStalled",
    "activity",
    "current_activity",
    "events",
    "query",
    "workflow",
]
