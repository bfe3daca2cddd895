// A run's events, a page at a time. With no page in the address, it follows the latest.

import { changed, go, parameter } from "./address.js";
import { get } from "./api.js";
import { toast } from "./dialog.js";
import { h, hasSelection, patch } from "./dom.js";
import { clock, count } from "./format.js";
import { show } from "./json.js";
import { Poll } from "./live.js";
import { code, linkButton, moment, runLink, showErrorIn } from "./parts.js";

const PAGE_EVENTS = 50;
const VALUE_BYTES = 16_384;
const BAD = /Failed|Stalled|Refused|Rejected|TimedOut|Terminated|Skipped/;

export function eventList(id, runId) {
  const element = h("section.card.events");
  const opened = new Set();
  const whole = new Map();
  let run = null;
  let page = null;
  let wanted = null;

  const read = (query) => get("api/runs/-/history", { id, run_id: runId, ...query });
  const latestFrom = () => Math.max(run.first_seq, run.last_seq - PAGE_EVENTS + 1);

  async function load() {
    if (!run) return null;
    // What is being read must not slide off the page as new events come.
    const reading =
      page?.following &&
      (hasSelection(element) || element.querySelector("[open], .event :focus-visible"));
    const asked = Number.parseInt(parameter("from"));
    const from = Math.max(asked || (reading ? page.from : latestFrom()), run.first_seq);
    const key = `${run.run_id} ${from} ${run.last_seq}`;
    const answer =
      page?.key === key
        ? page
        : await read({ from_seq: from, limit: PAGE_EVENTS, max_value_bytes: VALUE_BYTES });
    return { ...answer, key, from, following: !asked };
  }

  function draw(answer = page) {
    page = answer;
    if (!page) return;
    const { events, from, first_seq, last_seq, next } = page;
    const range = events.length ? `${count(events[0].seq)} to ${count(events.at(-1).seq)}` : "none";
    const abandoned = events.length && events.at(-1).seq - events[0].seq + 1 - events.length;
    const less = abandoned ? `, less ${count(abandoned)} abandoned` : "";
    const latest = linkButton("Latest", (next || !page.following) && changed({ from: null }));
    latest.onclick = () => {
      page.following = false;
      poll.refresh();
    };
    const pager = h(
      "div.pager",
      linkButton("First", from > first_seq && changed({ from: first_seq })),
      linkButton(
        "Earlier",
        from > first_seq && changed({ from: Math.max(first_seq, from - PAGE_EVENTS) }),
      ),
      linkButton("Later", next && changed({ from: next })),
      latest,
    );
    const paged = from > first_seq || next !== null;
    const header = h(
      "header",
      h("h2", "Events"),
      h("span.muted", `${range} of ${count(last_seq)}${less}`),
      paged && [jump(), pager],
    );
    const rows = events.flatMap((event, place) => [
      gap(place ? events[place - 1].seq + 1 : Math.max(from, first_seq), event.seq - 1),
      row(event),
    ]);
    patch(element, header, rows, next !== null && gap(events.at(-1).seq + 1, next - 1));
    const target = wanted && element.querySelector(`[data-seq="${wanted}"]`);
    if (target) {
      wanted = null;
      target.open = true;
      target.firstChild.focus({ preventScroll: true });
      target.scrollIntoView({ block: "center" });
    }
  }

  function row(event) {
    const ontoggle = ({ target }) => {
      if (target.open) opened.add(event.seq);
      else opened.delete(event.seq);
      draw();
    };
    return h(
      BAD.test(event.event) ? "details.event.wrong" : "details.event",
      { key: event.seq, "data-seq": event.seq, open: opened.has(event.seq), ontoggle },
      h(
        "summary",
        h("span.seq", event.seq),
        moment(event.recorded_at, clock(event.recorded_at, true)),
        h(`span.name.${event.family}`, event.event),
        h("span.gist", event.summary),
      ),
      opened.has(event.seq) && payload(whole.get(event.seq) ?? event),
    );
  }

  function payload({ seq, data }) {
    const text = show(data);
    const other = data.child_id ?? data.target_id ?? data.sender ?? data.parent?.[0];
    const traceback =
      data.traceback ?? data.failure?.traceback ?? data.failure?.attributes?.traceback;
    const cut = !whole.has(seq) && text.includes('"$omitted"');
    return h(
      "div.payload",
      other && h("p", "Run ", runLink(other)),
      code(text),
      typeof traceback === "string" && traceback && code(traceback),
      cut && h("button", { onclick: () => loadWhole(seq) }, "Load the large values"),
    );
  }

  async function loadWhole(seq) {
    try {
      whole.set(seq, (await read({ from_seq: seq, limit: 1 })).events[0]);
      draw();
    } catch (error) {
      toast(error.message);
    }
  }

  function jump() {
    const onsubmit = (event) => {
      event.preventDefault();
      reveal(Number(new FormData(event.target).get("seq")));
    };
    const input = {
      name: "seq",
      pattern: "[0-9]{1,15}",
      required: true,
      placeholder: "Go to #",
      autocomplete: "off",
    };
    return h(
      "form.jump",
      { onsubmit },
      h("input", { ...input, "aria-label": "Go to an event by its number" }),
    );
  }

  function reveal(seq) {
    wanted = Math.min(Math.max(seq, run.first_seq), run.last_seq);
    if (page?.events.some((each) => each.seq === wanted)) draw();
    else go({ from: wanted });
  }

  /** Told where the run's events begin and end, whenever that is known anew. */
  function follow(latest) {
    const isNews = run?.run_id !== latest.run_id || run.last_seq !== latest.last_seq;
    run = latest;
    if (isNews) page ? poll.hurry() : poll.refresh();
  }

  const poll = new Poll(load, draw, showErrorIn(element));
  return { element, poll, follow, reveal };
}

/** Within a run, only a retry or a fork leaves numbers out. */
function gap(first, last) {
  if (first > last) return null;
  const which =
    first === last ? `Event ${count(first)} was` : `Events ${count(first)} to ${count(last)} were`;
  return h("p.abandoned.muted", { key: `gap ${first}` }, `${which} abandoned by a retry or a fork.`);
}
