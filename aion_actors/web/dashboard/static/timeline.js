// The chart of a run's steps. The server has already cut them down to what can be drawn.

import { changed, parameter } from "./address.js";
import { h } from "./dom.js";
import { count, duration, local, plural, relative, roughly } from "./format.js";
import { empty, linkButton, runLink } from "./parts.js";
import { timeScale } from "./time-scale.js";

const PHASES = {
  queued: "queued",
  running: "attempt",
  failed: "failed attempt",
  backoff: "backoff",
  earlier: "earlier attempts",
};

const span = (left, width) => `left:${left.toFixed(2)}%;width:${width.toFixed(2)}%`;
const zoomTo = (start, end) => changed({ start: Math.floor(start), end: Math.ceil(end) });

/** `reveal` shows the event with a given number. */
export function timeline(chart, reveal) {
  const grouped = chart.groups.length > 0;
  const zoomed = parameter("start") !== null;
  const latest = chart.ended ? chart.end : chart.now;
  const end = grouped || zoomed ? chart.end : Math.max(latest, chart.end);
  const times = chart.steps.flatMap((step) => [
    step.start,
    step.end,
    ...step.phases.map(([, at]) => at),
  ]);
  const lengths = chart.steps.map((step) => (step.end ?? latest) - step.start);
  const shortest = Math.min(...lengths.filter((each) => each > 0));
  const scale = timeScale(chart.start, end, grouped ? [] : times, chart.began, shortest);
  const header = h(
    "header",
    h("h2", "Timeline"),
    h(
      "span.muted",
      plural(chart.step_count, "step"),
      grouped && ", by name. Click a bar to zoom in.",
    ),
    legend(grouped),
    zoomButtons(chart, end, zoomed),
  );
  if (!chart.step_count) {
    const text = "Activities, timers, signals, updates, promises and children are drawn here.";
    return [header, empty(zoomed ? "No steps in this stretch" : "No steps yet", text)];
  }
  const guides = [
    scale.ticks.map(({ at, text }) => h("span.tick", { style: `left:${at.toFixed(2)}%` }, text)),
    scale.folds.map(({ at, width, text }) =>
      h(
        "span.fold",
        { style: span(at, width), title: "Nothing happened here. Not to scale." },
        text,
      ),
    ),
  ];
  return [
    header,
    h(
      "div.lanes",
      h("div.guides", { "aria-hidden": "true" }, guides),
      chart.groups.map((group) => groupLane(group, chart, reveal)),
      grouped && chart.steps.length > 0 && h("h3", "The latest that are open or went wrong"),
      chart.steps.map((step) => stepLane(step, scale, chart, latest, reveal)),
    ),
  ];
}

function legend(grouped) {
  const key = (look, text) => h("span", h(`i.bar.${look}`), text);
  const keys = [
    key("queued", "queued"),
    key("running", "attempt"),
    key("failed", "failed"),
    key("backoff", "backoff"),
  ];
  return h("div.legend", !grouped && keys);
}

function zoomButtons({ start, began }, end, zoomed) {
  const part = (end - start) / 4;
  const back = Math.min(2 * part, start - began);
  return h(
    "div.pager",
    linkButton("‹", back > 0 && zoomTo(start - back, end - back), "Pan earlier"),
    linkButton("+", part > 10 && zoomTo(start + part, end - part), "Zoom in"),
    linkButton("−", zoomed && zoomTo(start - back, end + 2 * part), "Zoom out"),
    linkButton("›", zoomed && zoomTo(start + 2 * part, end + 2 * part), "Pan later"),
    linkButton("Whole run", zoomed && changed({ start: null, end: null })),
  );
}

function lane(key, { kind, name, seq, link }, reveal, marks, summary) {
  const label = h(
    "button.link",
    { onclick: () => reveal(seq), title: `${name}: see event ${seq}` },
    name,
  );
  return h(
    `div.lane.${kind}`,
    { key },
    h("div.label", h(`span.kind.${kind}`, kind), label, link && runLink(link)),
    h("div.track", marks),
    summary,
  );
}

function stepLane(step, scale, chart, latest, reveal) {
  const end = Math.max(step.end ?? latest, step.start);
  const length = Math.max(end - step.start - step.idle, 0) / 1000;
  const bar = (look, from, to, what) => {
    if (to < chart.start || (parameter("end") && from > chart.end)) return null;
    const title = `${what}: ${duration((to - from) / 1000)} from ${local(from / 1000, true)}`;
    return h(`i.bar.${look}`, {
      style: span(scale.place(from), scale.place(to) - scale.place(from)),
      title,
    });
  };
  const isOpen = step.end === null && !chart.ended;
  const look = step.name === "stalled" && step.kind === "run" ? "failed" : step.outcome;
  let marks;
  if (step.phases.length) {
    marks = step.phases.map(([state, from], place) => {
      const next = step.phases[place + 1];
      const shown = !next && state === "running" && step.end !== null ? look : state;
      return bar(shown, from, next?.[1] ?? end, PHASES[shown] ?? "attempt");
    });
  } else {
    marks = bar(length || isOpen ? look : `${look}.point`, step.start, end, step.name);
  }
  const words = [
    step.attempts > 1 && plural(step.attempts, "attempt"),
    step.outcome === "failed" && step.kind !== "run" && "failed",
    step.outcome === "cancelled" && step.kind !== "run" && "cancelled",
    step.end === null && chart.ended && "unfinished",
    isOpen && (step.due ? `due ${relative(step.due / 1000)}` : `${roughly(length)} so far`),
    !isOpen && length > 0 && duration(length),
  ].filter(Boolean);
  const bad = look === "failed" || (isOpen && step.note);
  const text = words.join(", ");
  const summary = h(bad ? "div.summary.bad" : "div.summary", { title: step.note ?? text }, text);
  return lane(step.seq, step, reveal, marks, summary);
}

function groupLane(group, { start, end }, reveal) {
  const most = Math.max(...group.active);
  const width = 100 / group.active.length;
  const time = (bucket) => start + ((end - start) * bucket) / group.active.length;
  const marks = group.active.map((active, bucket) => {
    if (!active) return null;
    const trouble = group.trouble[bucket];
    return h(trouble ? "a.bucket.failed" : "a.bucket", {
      key: bucket,
      href: zoomTo(time(bucket), time(bucket + 1)),
      // The zoom buttons do the same, in far fewer tab stops.
      tabindex: -1,
      title: `${plural(active, "step")}${trouble ? `, ${count(trouble)} with failures` : ""}`,
      style: `${span(bucket * width, width)};--share:${(active / most).toFixed(2)}`,
    });
  });
  const troubled = group.troubled > 0 && h("span.bad", `, ${count(group.troubled)} with failures`);
  return lane(
    `${group.kind} ${group.name}`,
    group,
    reveal,
    marks,
    h("div.summary", count(group.count), troubled),
  );
}
