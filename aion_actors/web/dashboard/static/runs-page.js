// The list of runs, with its counts and filters.

import { changed, current, go, href, parameter } from "./address.js";
import { get } from "./api.js";
import { bulkButtons } from "./bulk-actions.js";
import { inWords, splitConditions } from "./conditions.js";
import { field } from "./dialog.js";
import { h, hasSelection, patch } from "./dom.js";
import { count, local } from "./format.js";
import { Poll } from "./live.js";
import { attributeChips, badge, empty, linkButton, moment, runLink } from "./parts.js";
import { showErrorIn, statusName, table } from "./parts.js";

const PAGE_ROWS = 50;
const MAX_TYPES = 200;
const STATUSES =
  "queued running stalled paused failed timed_out terminated cancelled completed".split(" ");
const FILTERS = ["type", "status", "where", "started_after", "started_before", "parent", "queue"];

const chosenStatuses = () => parameter("status")?.split(",") ?? [];
// The API pages one way, so the address keeps the cursor of every page on the way here.
const cursors = () => current().query.getAll("cursor");
const chosenFilters = () =>
  Object.fromEntries(FILTERS.map((name) => [name, current().query.getAll(name)]));

export function runsPage() {
  const tiles = h("nav.tiles", { "aria-label": "Filter by status" });
  const types = h("datalist", { id: "types" });
  const list = h("section.card", { tabindex: -1 }, h("p.loading", "Loading…"));
  const filters = filterForm();
  let pagedTo = cursors().at(-1);
  let counts = [];
  let listed = null;

  function showCounts(answer = counts) {
    counts = answer;
    patch(tiles, statusTiles(counts));
    const names = [...new Set(counts.map((each) => each.workflow_type))].slice(0, MAX_TYPES);
    patch(
      types,
      names.map((value) => h("option", { value })),
    );
  }

  function load() {
    return get("api/runs", { ...chosenFilters(), cursor: cursors().at(-1), limit: PAGE_ROWS });
  }

  function showRuns({ runs, next }) {
    // New runs would push the text that is being copied off the page.
    if (listed === location.hash && hasSelection(list)) return false;
    listed = location.hash;
    const cursor = cursors().at(-1);
    const pager = h(
      "footer.pager",
      linkButton("Newest", cursor && changed({ cursor: null })),
      linkButton("Newer", cursor && changed({ cursor: cursors().slice(0, -1) })),
      linkButton("Older", next && changed({ cursor: [...cursors(), next] })),
    );
    const headings = ["Id", "Status", "Workflow", "Started", "Last event", "Attributes"];
    patch(
      list,
      runs.length > 0 && FILTERS.some(parameter) && bulkButtons(chosenFilters, chosenStatuses()),
      runs.length ? table(headings, runs.map(row)) : nothing(),
      (cursor || next) && pager,
    );
  }

  return {
    title: "Runs",
    content: h("div.runs", h("h1.unseen", "Runs"), tiles, filters.form, types, list),
    polls: [
      new Poll(() => get("api/counts"), showCounts, showErrorIn(tiles)),
      new Poll(load, showRuns, showErrorIn(list)),
    ],
    moved() {
      filters.fill();
      showCounts();
      if (pagedTo !== cursors().at(-1) && list.contains(document.activeElement)) {
        list.focus({ preventScroll: true });
        list.scrollIntoView();
      }
      pagedTo = cursors().at(-1);
    },
  };
}

function statusTiles(counts) {
  const type = parameter("type");
  const chosen = chosenStatuses();
  return [null, ...STATUSES].map((status) => {
    const total = counts
      .filter(
        (each) => (!type || each.workflow_type === type) && (!status || each.status === status),
      )
      .reduce((sum, each) => sum + each.count, 0);
    const on = status ? chosen.includes(status) : !chosen.length;
    return h(
      `a.tile.${status ?? "all"}${total ? "" : ".none"}`,
      { href: changed({ status: on ? null : status, cursor: null }), "aria-current": String(on) },
      h("strong", count(total)),
      h("span", statusName(status ?? "all")),
    );
  });
}

function filterForm() {
  const input = (name, placeholder, list) =>
    h("input", { name, placeholder, list, autocomplete: "off", spellcheck: "false" });
  const problem = h("p.error", { role: "alert" });
  const form = h(
    "form.filters",
    field("Workflow", input("type", "any", "types")),
    field("Attributes", input("where", "region=eu total>=100 tags~gift")),
    field("Started after", input("started_after", "2h, or 2030-01-31 12:00")),
    field("Started before", input("started_before", "now")),
    field("Parent", input("parent", "any id")),
    field("Queue", input("queue", "any")),
    h("button.primary", "Filter"),
    h("a.button", { href: href("runs"), onclick: () => form.reset() }, "Clear"),
    problem,
  );
  const filled = new Map();
  form.onreset = () => patch(problem);
  form.onsubmit = (event) => {
    event.preventDefault();
    patch(problem);
    // What came from a link is exact, and reading it again as typed text could change it.
    const edited = [...form.querySelectorAll("input")].filter(
      (each) => each.value !== filled.get(each),
    );
    try {
      go({ ...Object.fromEntries(edited.map((each) => [each.name, read(each)])), cursor: null });
    } catch (error) {
      patch(problem, error.message);
    }
  };

  function fill() {
    patch(problem);
    for (const each of form.querySelectorAll("input")) {
      const text = current().query.getAll(each.name).join(" ");
      if (filled.get(each) !== text) each.value = text;
      filled.set(each, text);
    }
  }

  fill();
  return { form, fill };
}

function read({ name, value }) {
  if (name === "where") return splitConditions(value);
  const text = value.trim();
  const [, day, time = "00:00"] = /^(\d{4}-\d\d-\d\d)(?:[T ]([\d:.]+))?$/.exec(text) ?? [];
  // The list shows times in the reader's zone, and the API would take one with no zone as UTC.
  const ahead = -new Date(`${day}T${time}`).getTimezoneOffset();
  if (!name.startsWith("started_") || Number.isNaN(ahead)) return text;
  const offset = new Date(Math.abs(ahead) * 60_000).toISOString().slice(11, 16);
  return `${day} ${time}${ahead < 0 ? "-" : "+"}${offset}`;
}

function row(run) {
  return h(
    "tr",
    { key: run.id },
    h("td", runLink(run.id)),
    h("td", badge(run.status), run.retrying && retrying(run.retrying)),
    h("td", run.workflow_type, run.version > 1 && h("span.muted", ` v${run.version}`)),
    h("td", moment(run.started_at, local(run.started_at))),
    h("td", moment(run.updated_at)),
    h("td", h("div.chips", attributeChips(run, 4))),
  );
}

function retrying({ attempt, failure }) {
  const text = `attempt ${count(attempt)} failed: ${failure}`;
  return [" ", h("span.badge.stalled", "retrying"), h("div.retrying.bad", text)];
}

function nothing() {
  if ([...FILTERS, "cursor"].some(parameter)) {
    const sought = current().query.getAll("where").filter(Boolean).map(inWords);
    const hint = 'Text that looks like a number needs "quotes", a time its zone, and a list ~.';
    return empty(
      "No run matches",
      sought.length > 0 && [`None has ${sought.join(", and ")}.`, h("br"), hint, h("br")],
      h("a", { href: href("runs") }, "Clear the filters"),
    );
  }
  return empty(
    "No runs yet",
    "Start one with ",
    h("code", "aion start WORKFLOW"),
    " and it will appear here.",
  );
}
