// The running engines, and the shards that each owns.

import { href } from "./address.js";
import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count, plural, roughly } from "./format.js";
import { Poll } from "./live.js";
import { empty, showErrorIn, table } from "./parts.js";

const HEADINGS = ["Node", "Shards", "Count", "Age", "Last heard", "Also runs"];

export const nodeName = (node) => node.label ?? "Not answering";

/** Such as "0–20, 33". */
export function ranges(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}

export function nodesPage() {
  const card = h("section.card.nodes", h("p.loading", "Loading…"));

  function draw({ nodes, shard_count, unowned_shards }) {
    const summary = `${plural(nodes.length, "node")}, ${plural(shard_count, "shard")}`;
    patch(
      card,
      h("header", h("h1", "Nodes"), h("span.muted", summary)),
      nodes.length
        ? table(HEADINGS, [...nodes.map(row), unowned_shards.length > 0 && gap(unowned_shards)])
        : empty("No engine is running", "Start one, as with ", h("code", "aion serve"), "."),
    );
  }

  const poll = new Poll(() => get("api/nodes"), draw, showErrorIn(card));
  return { title: "Nodes", content: card, polls: [poll] };
}

function row(node) {
  const seconds = (amount, after = "") => amount !== null && roughly(amount * 1000) + after;
  const link = { href: href("tree", { node: node.id }), title: "Its supervision trees" };
  return h(
    "tr",
    { key: node.id ?? "owner" },
    h(
      "td",
      node.shards.length ? h("a.id", link, nodeName(node)) : h("span.id", nodeName(node)),
      node.is_self && h("span.muted", " (serves this page)"),
    ),
    h("td.shards", ranges(node.shards) || h("span.muted", "None for the moment")),
    h("td", count(node.shards.length)),
    h("td", seconds(node.age_seconds)),
    h("td", seconds(node.silent_seconds, " ago")),
    h("td", duties(node)),
  );
}

function duties(node) {
  if (node.lacks.length) return `Nothing: a client, as it lacks ${node.lacks.join(", ")}`;
  return node.runs_schedules && "Schedules, retention, trees";
}

function gap(shards) {
  return h(
    "tr",
    { key: "unowned" },
    h("td", h("span.badge.stalled", "No owner")),
    h("td.shards", ranges(shards)),
    h("td", count(shards.length)),
    h("td.muted", { colspan: 3 }, "Their runs wait until a node takes them."),
  );
}
