// The small pieces that several pages share.

import { href } from "./address.js";
import { conditionFor } from "./conditions.js";
import { h, patch } from "./dom.js";
import { count, local, relative } from "./format.js";
import { entries, show } from "./json.js";

export const statusName = (status) => status.replaceAll("_", " ");
export const badge = (status) => h(`span.badge.${status}`, statusName(status));
export const runLink = (id, text = id) => h("a.id", { href: href("run", { id }), title: id }, text);
export const queueLink = (name) => h("a", { href: href("queues", { name }) }, name);
export const empty = (title, ...text) => h("div.empty", h("strong", title), h("p", text));

export function moment(time, text = relative(time)) {
  return h("time", { title: `${local(time, true)}, or ${new Date(time).toISOString()}` }, text);
}

export function table(headings, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((each) => h("th", { scope: "col" }, each)),
    ),
  );
  // On a phone there are no columns, and each cell shows its own heading.
  for (const row of rows.flat().filter(Boolean)) {
    for (const cell of [...row.cells].slice(1)) {
      if (typeof headings[cell.cellIndex] === "string" && cell.colSpan === 1)
        cell.dataset.label = headings[cell.cellIndex];
    }
  }
  return h("div.scroll", h("table", head, h("tbody", rows)));
}

/** It stays in the tab order when it leads nowhere, so that paging to the end keeps the focus. */
export function linkButton(text, address, label) {
  const state = address ? { href: address } : { role: "link", "aria-disabled": "true" };
  return h(
    "a.button",
    { key: text, tabindex: 0, "aria-label": label, title: label, ...state },
    text,
  );
}

export const code = (text) => h("pre", { tabindex: 0 }, text);

/** `offer` is the way to see a value that was too large to send. */
export function value(json, offer) {
  const size = json?.$omitted;
  return size ? h("p.muted", `${count(size)} bytes. `, offer) : code(show(json));
}

export function attributeChips({ attributes, datetime_attributes }, most = Infinity) {
  const all = entries(attributes);
  const chips = all.slice(0, most).map(([name, each]) => {
    const where = conditionFor(name, each, datetime_attributes.includes(name));
    const properties = { key: name, href: where && href("runs", { where }), title: where };
    return h("a.chip", properties, h("span", name), typeof each === "string" ? each : show(each));
  });
  return [chips, all.length > most && h("span.muted", `+${all.length - most}`)];
}

/** For a poll's errors. */
export function showErrorIn(element) {
  return (error) => patch(element, h("p.error", { role: "alert" }, error.message));
}
