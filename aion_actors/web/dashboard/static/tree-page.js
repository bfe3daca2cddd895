// The engine's supervision trees.

import { changed, href, parameter } from "./address.js";
import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { Poll } from "./live.js";
import { nodeName } from "./nodes-page.js";
import { empty, linkButton, runLink, showErrorIn, table } from "./parts.js";

const USUAL_RUNS = 20;
const MORE_RUNS = 200;
const MAX_ROWS = 600;

export function treePage() {
  const card = h("section.card.tree", h("p.loading", "Loading…"));
  const folded = new Set();
  let shown;

  function draw(answer = shown) {
    shown = answer;
    const [tree, nodes] = shown;
    const rows = [];
    for (const root of tree.roots) addRows(rows, root, []);
    const processes = `${count(tree.process_count)} processes in pid ${tree.os_pid} on ${tree.host}`;
    patch(
      card,
      h("header", h("h1", "Supervision"), h("span.muted", processes), choice(tree, nodes)),
      table(["Process", "Strategy", "Restarts", "Mailbox", "Parked in", "Line"], rows),
      rows.length >= MAX_ROWS &&
        h("p.muted", `The first ${MAX_ROWS} rows. Fold a supervisor to see others.`),
    );
  }

  function addRows(rows, node, above) {
    if (rows.length >= MAX_ROWS) return;
    const path = [...above, node.id];
    const key = JSON.stringify(path);
    const isOpen = !folded.has(key);
    const onclick = () => {
      if (!folded.delete(key)) folded.add(key);
      draw();
    };
    const toggle = {
      onclick,
      "aria-expanded": String(isOpen),
      "aria-label": `Children of ${node.id}`,
    };
    rows.push(
      row(
        key,
        node,
        above.length,
        node.children.length ? h("button.twist", toggle) : h("span.twist"),
      ),
    );
    if (!isOpen) return;
    for (const child of node.children) addRows(rows, child, path);
    if (node.more) rows.push(moreRow(key, node.more, path.length));
  }

  function failed(error) {
    if (parameter("node") && ["NoEngine", "InvalidValue"].includes(error.type)) {
      const link = h("a", { href: href("nodes") }, "See the nodes");
      return patch(card, empty("That node has left, or has no shards", link));
    }
    if (error.type !== "NoEngine") return showErrorIn(card)(error);
    patch(
      card,
      empty(
        "There are no processes",
        "They appear when an engine starts, as with ",
        h("code", "aion serve"),
        ".",
      ),
    );
  }

  // A store with one shard never has a choice, and its owner need not be asked twice.
  let isSingle = false;
  async function load() {
    const max_children = parameter("more") ? MORE_RUNS : USUAL_RUNS;
    const [tree, found] = await Promise.all([
      get("api/tree", { max_children, node: parameter("node") }),
      isSingle ? null : get("api/nodes"),
    ]);
    isSingle ||= found.shard_count === 1;
    return [tree, found?.nodes ?? []];
  }

  return { title: "Supervision", content: card, polls: [new Poll(load, draw, failed)] };
}

function choice(tree, nodes) {
  const isShown = (node) =>
    parameter("node") === node.id || (!parameter("node") && node.label === `${tree.host}:${tree.os_pid}`);
  const button = (node) =>
    linkButton(nodeName(node), !isShown(node) && node.shards.length && changed({ node: node.id }));
  return nodes.length > 1 && h("nav.pager", { "aria-label": "Nodes" }, nodes.map(button));
}

function row(key, node, depth, twist) {
  const name =
    node.workflow_id === null
      ? h(node.strategy ? "strong" : "span", node.id)
      : runLink(node.workflow_id);
  const state =
    node.pid === null ? h("span.badge.failed", "down") : h("span.muted", `#${node.pid}`);
  const number = (amount, look) =>
    h("td", h(amount ? `span.badge.${look}` : "span.muted", count(amount)));
  return h(
    "tr",
    { key },
    h("td", h("div.process", { style: `--depth:${depth}` }, twist, name, state)),
    h("td.muted", node.strategy),
    number(node.restarts, "stalled"),
    number(node.mailbox_depth, "running"),
    h("td", node.waiting),
    h(
      "td.id.muted",
      { title: node.location },
      node.location?.replace(/^.*\/(?=[^/]+\/[^/]+$)/, ""),
    ),
  );
}

function moreRow(key, more, depth) {
  const link = !parameter("more") && h("a", { href: changed({ more: 1 }) }, "Show more");
  const text = h(
    "div.process",
    { style: `--depth:${depth}` },
    h("span.twist"),
    h("span.muted", `and ${count(more)} more`),
    link,
  );
  return h("tr", { key: `more ${key}` }, h("td", { colspan: 6 }, text));
}
