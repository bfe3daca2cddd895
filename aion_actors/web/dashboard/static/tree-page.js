// The supervision trees: the user's, the durable ones, and the engine's own.

import { changed, href, parameter } from "./address.js";
import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { durableTable } from "./durable-trees.js";
import { count } from "./format.js";
import { Poll } from "./live.js";
import { nodeName } from "./nodes-page.js";
import { badge, empty, linkButton, runLink, showErrorIn } from "./parts.js";
import { numberCell, treeTable } from "./tree-table.js";

const USUAL_RUNS = 20;
const MORE_RUNS = 200;
const HEADINGS = ["Process", "Strategy", "Restarts", "Mailbox", "Parked in", "Line"];

export function treePage() {
  const card = h("div.trees", h("p.loading", "Loading…"));
  const folded = new Set();
  let shown;

  function draw(answer = shown) {
    shown = answer;
    const [tree, nodes] = shown;
    const redraw = () => draw();
    const processTable = (roots) => treeTable(HEADINGS, roots, cells, folded, redraw, showMore());
    const section = (title, note, ...content) =>
      h(
        "section.card.tree",
        { key: title },
        h("header", h("h2", title), h("span.muted", note)),
        content,
      );
    const processes = `${count(tree.process_count)} processes in pid ${tree.os_pid} on ${tree.host}`;
    const yours = tree.roots.slice(0, -1);
    patch(
      card,
      h("header", h("h1", "Supervision"), h("span.muted", processes), choice(tree, nodes)),
      yours.length > 0 && section("Your trees", "Supervisor processes", processTable(yours)),
      tree.durable.length > 0 &&
        section(
          "Durable trees",
          "Those of ctx.supervise, on all nodes",
          durableTable(tree.durable, folded, redraw, showMore()),
          tree.more_durable > 0 && moreTrees(tree.more_durable),
        ),
      section("The engine's own", "The runs that are awake", processTable(tree.roots.slice(-1))),
    );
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

const showMore = () => !parameter("more") && h("a", { href: changed({ more: 1 }) }, "Show more");

function moreTrees(more) {
  const all = href("runs", { type: "aion.supervisor" });
  return h("p.muted", `And ${count(more)} more. `, h("a", { href: all }, "List them"));
}

function cells(node) {
  const name =
    node.workflow_id === null
      ? h(node.strategy ? "strong" : "span", node.id)
      : runLink(node.workflow_id);
  const state =
    node.pid === null ? h("span.badge.failed", "down") : h("span.muted", `#${node.pid}`);
  return [
    [name, state, node.run_status && badge(node.run_status)],
    h("td.muted", node.strategy),
    numberCell(node.restarts, "stalled"),
    numberCell(node.mailbox_depth, "running"),
    node.pid === null ? whyDown(node) : whereParked(node),
  ];
}

function whyDown({ waiting, reason }) {
  const text = waiting ? `Waiting for ${waiting}` : "Stays down";
  return h("td.why-not.bad", { colspan: 2 }, text, reason && `, because ${reason}`);
}

function whereParked({ waiting, location }) {
  const line = location?.replace(/^.*\/(?=[^/]+\/[^/]+$)/, "");
  return [h("td", waiting), h("td.id.muted", { title: location }, line)];
}
