"""``aion tree``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import Styled, on_terminal, print_json, print_line
from aion_actors.operations.forms import DurableChild, DurableTree, TreeNode

_Node = TreeNode | DurableTree | DurableChild


def tree(
    options: Options,
    max_children: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=1000,
            help="How many runs of each workflow, durable trees, and children of those to show.",
        ),
    ] = 20,
    node: Annotated[
        str | None,
        typer.Option("--node", metavar="NODE", help="Whose, as `aion nodes` names it."),
    ] = None,
) -> None:
    """Show the supervision trees: yours, the durable ones, and the engine's own.

    By default it asks the node that runs the schedules.
    """
    with options.operations() as operations:
        found = complete(operations.overview.tree(max_children, node))
    if options.json:
        print_json(found)
        return
    print_line(f"engine on {found.host}, pid {found.os_pid}, {found.process_count:,} processes")
    users: list[_Node] = [*found.roots[:-1], *found.durable]
    for each in users:
        print_tree(each)
    if found.more_durable:
        listing = "`aion list --type aion.supervisor` lists them"
        print_line(Styled(f"and {found.more_durable:,} more durable trees; {listing}", "dim"))
    for root in found.roots[-1:]:
        print_tree(root)


def print_tree(node: _Node, lead: str = "", indent: str = "") -> None:
    if isinstance(node, DurableTree):
        name, facts, is_down = node.workflow_id, _tree_facts(node), False
    elif isinstance(node, DurableChild):
        name, facts, is_down = node.id, _child_facts(node), node.status == "restarting"
    else:
        name, facts, is_down = node.id, _process_facts(node), node.pid is None
    style = "red" if is_down or node.run_status == "stalled" else "bold" if node.strategy else ""
    words = ", ".join(each for each in facts if isinstance(each, str))
    print_line(Styled(lead, "dim"), Styled(name, style), Styled(f"  {words}", "dim"))
    fork, end, bar = ("├─ ", "└─ ", "│  ") if on_terminal() else ("  ", "  ", "  ")
    children: Sequence[_Node] = node.children
    for at, child in enumerate(children, 1):
        if at == len(children) and not node.more:
            print_tree(child, indent + end, indent + " " * len(bar))
        else:
            print_tree(child, indent + fork, indent + bar)
    if node.more:
        print_line(Styled(f"{indent}{end}and {node.more:,} more", "dim"))


def _tree_facts(tree: DurableTree) -> list[object]:
    return [
        "durable",
        tree.strategy,
        tree.name and f"named {tree.name}",
        tree.parent_id and f"of workflow {tree.parent_id}",
        tree.run_status != "running" and tree.run_status,
        tree.problem and f"restarts not known: {tree.problem}",
    ]


def _child_facts(child: DurableChild) -> list[object]:
    return [
        child.status != "running" and child.status,
        child.strategy,
        child.workflow_id and f"workflow {child.workflow_id} ({child.run_status or 'no run'})",
        child.restarts and f"restarts {child.restarts:,}",
        child.last_exit and f"last exit: {child.last_exit}",
    ]


def _process_facts(node: TreeNode) -> list[object]:
    return [
        "down" if node.pid is None else f"<{node.pid}>",
        node.reason,
        node.strategy,
        node.name not in (None, node.id) and f"named {node.name}",
        node.run_status and f"workflow {node.workflow_id} ({node.run_status})",
        node.restarts and f"restarts {node.restarts:,}",
        node.mailbox_depth and f"mailbox {node.mailbox_depth:,}",
        not node.strategy and node.waiting and f"waiting: {node.waiting}",
        not node.strategy and node.location and f"at {node.location}",
    ]
