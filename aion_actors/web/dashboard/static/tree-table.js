// A table of trees whose branches fold.

import { h } from "./dom.js";
import { count } from "./format.js";
import { table } from "./parts.js";

const MAX_ROWS = 600;

/**
 * A node has `children`, and counts in `more` those that the server left out. `cells` gives what
 * goes in a node's first cell, and then its other cells. `folded` is kept by the caller.
 */
export function treeTable(headings, roots, cells, folded, redraw, offer) {
  const rows = [];
  let hidden = 0;
  const indented = (depth, ...content) => h("div.process", { style: `--depth:${depth}` }, content);

  function add(node, above) {
    const id = node.id ?? node.workflow_id;
    const path = [...above, id];
    const key = JSON.stringify(path);
    const isOpen = !folded.has(key);
    const onclick = () => {
      if (!folded.delete(key)) folded.add(key);
      redraw();
    };
    if (rows.length < MAX_ROWS) {
      const toggle = { onclick, "aria-expanded": String(isOpen), "aria-label": `Children of ${id}` };
      const twist = node.children.length ? h("button.twist", toggle) : h("span.twist");
      const [first, ...others] = cells(node);
      rows.push(h("tr", { key }, h("td", indented(above.length, twist, first)), others));
    } else hidden += 1;
    if (!isOpen) return;
    for (const child of node.children) add(child, path);
    if (node.more && !hidden) {
      const more = h("span.muted", `and ${count(node.more)} more`);
      const text = indented(path.length, h("span.twist"), more, offer && offer.cloneNode(true));
      rows.push(h("tr", { key: `more ${key}` }, h("td", { colspan: headings.length }, text)));
    }
  }

  for (const root of roots) add(root, []);
  return [
    table(headings, rows),
    hidden > 0 && h("p.muted", `And ${count(hidden)} more rows. Fold a supervisor to see them.`),
  ];
}

export const numberCell = (amount, look) =>
  h("td", amount != null && h(amount ? `span.badge.${look}` : "span.muted", count(amount)));
