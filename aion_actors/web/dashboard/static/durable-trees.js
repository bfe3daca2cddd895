// The trees of ctx.supervise, for the supervision page and for a supervisor's own.

import { h } from "./dom.js";
import { badge, runLink } from "./parts.js";
import { numberCell, treeTable } from "./tree-table.js";

const HEADINGS = ["Supervisor or child", "Status", "Workflow", "Strategy", "Restarts", "Last exit"];

export function durableTable(trees, folded, redraw, offer) {
  const cells = (node) => ("problem" in node ? rootCells(node) : childCells(node));
  return treeTable(HEADINGS, trees, cells, folded, redraw, offer);
}

function rootCells({ workflow_id, parent_id, name, strategy, run_status, problem }) {
  const note = problem
    ? `Restarts are not known: ${problem}.`
    : run_status === "paused" && "It restarts nothing until it is resumed.";
  return [
    [h("strong", runLink(workflow_id)), h("span.muted", name)],
    h("td", badge(run_status)),
    h("td.muted", parent_id !== null && ["for ", runLink(parent_id)]),
    h("td.muted", strategy),
    h("td.why-not.bad", { colspan: 2 }, note),
  ];
}

function childCells({ id, workflow_id, workflow_type, run_status, status, ...child }) {
  // The store knows of a stall or an end before the supervisor does, if that ever hears of it.
  const shown = status === "restarting" ? status : (run_status ?? status);
  return [
    run_status ? runLink(workflow_id, id) : h(child.strategy ? "strong" : "span", id),
    h("td", shown && badge(shown)),
    h("td", workflow_type),
    h("td.muted", child.strategy),
    numberCell(child.restarts, "stalled"),
    h("td", { title: child.last_exit }, child.last_exit),
  ];
}
