"""``aion tree``."""

from __future__ import annotations

from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import Styled, on_terminal, print_json, print_line
from aion_actors.operations.forms import TreeNode


def tree(
    options: Options,
    max_children: Annotated[
        int, typer.Option(metavar="N", min=0, max=1000, help="The runs to show of each workflow.")
    ] = 20,
    node: Annotated[
        str | None,
        typer.Option("--node", metavar="NODE", help="Whose, as `aion nodes` names it."),
    ] = None,
) -> None:
    """Show the running engine's supervision tree."""
    with options.operations() as operations:
        found = complete(operations.overview.tree(max_children, node))
    if options.json:
        print_json(found)
        return
    print_line(f"engine on {found.host}, pid {found.os_pid}, {found.process_count:,} processes")
    for root in found.roots:
        _print(root, "", "")


def _print(node: TreeNode, lead: str, indent: str) -> None:
    style = "red" if node.pid is None else "bold" if node.strategy else ""
    print_line(Styled(lead, "dim"), Styled(node.id, style), Styled(f"  {_facts(node)}", "dim"))
    fork, end, bar = ("├─ ", "└─ ", "│  ") if on_terminal() else ("  ", "  ", "  ")
    for at, child in enumerate(node.children, 1):
        if at == len(node.children) and not node.more:
            _print(child, indent + end, indent + " " * len(bar))
        else:
            _print(child, indent + fork, indent + bar)
    if node.more:
        print_line(Styled(f"{indent}{end}and {node.more:,} more", "dim"))


def _facts(node: TreeNode) -> str:
    facts = [
        "down" if node.pid is None else f"<{node.pid}>",
        node.strategy,
        node.name not in (None, node.id) and f"named {node.name}",
        node.restarts and f"restarts {node.restarts:,}",
        node.mailbox_depth and f"mailbox {node.mailbox_depth:,}",
        not node.strategy and node.waiting and f"waiting: {node.waiting}",
        not node.strategy and node.location and f"at {node.location}",
    ]
    return ", ".join(each for each in facts if isinstance(each, str))
