// Why a run is where it is, for the top of its page.

import { href } from "./address.js";
import { h } from "./dom.js";
import { count, now, plural, roughly } from "./format.js";
import { show } from "./json.js";
import { badge, moment, queueLink, runLink, statusName } from "./parts.js";
import { OPEN, isCancelling, statusToCome } from "./run-actions.js";

const MAX_WAITS = 8;
const HEARTBEAT_CHARACTERS = 300;
const ENDINGS = {
  completed: "Completed",
  failed: "Failed",
  cancelled: "Cancelled",
  terminated: "Terminated",
  timed_out: "Timed out",
  stalled: "Stalled",
  paused: "Paused",
};
const ADVICE = {
  paused: "It takes no step until it is resumed. What arrives meanwhile is kept.",
  failed: "Retry it once the cause is gone. If it has cleaned up, give the event to go back to.",
};
const CANCEL_PENDING = {
  stalled:
    "Once its code is fixed and it is retried, or the engine restarts, it cleans up and is " +
    "cancelled. Terminate ends it now, with no clean-up.",
  paused: "Once it is resumed, it cleans up and is cancelled.",
};
const DUE = { activity: "next attempt", delay: "ends", queue: "times out" };
const KINDS = { entity: "a reply from", condition: "a condition", message: "a message" };

export function diagnosis(run) {
  // What fails comes first, and a deadline after what it is the deadline of.
  const ranks = { queue: -1, delay: -1, nif: 1, timeout: 3 };
  const rank = (wait) => (wait.last_failure || isHalted(wait) ? 0 : (ranks[wait.kind] ?? 2));
  // A supervisor's children are shown in its tree.
  const waits = run.waiting_for
    .filter((wait) => !run.tree || wait.kind !== "child")
    .sort((one, other) => rank(one) - rank(other));
  const failing = run.status === "running" && (waits[0]?.last_failure || isHalted(waits[0]));
  const named = new Set(run.children?.troubled.map((each) => each.id));
  const listed = waits.filter((wait) => wait.kind !== "child" || !named.has(wait.name));
  const pending = pendingChanges(run);
  const notes = [
    !pending && ADVICE[run.status],
    run.pending_signals > 0 &&
      `${plural(run.pending_signals, "signal")} arrived that it has not taken.`,
    run.pending_requests > 0 &&
      `${plural(run.pending_requests, "request")} waiting for ` +
        `${run.engine_running ? "a validator" : "an engine"}, and not in its history yet.`,
    run.next_run_id && "A debounced start begins another run once this one has ended.",
    run.status === "running" &&
      !run.engine_running &&
      "With no engine, the signals it waits for are unknown.",
  ].filter(Boolean);
  return h(
    `section.card.diagnosis.${failing ? "stalled" : run.status}`,
    h("h2", headline(run, waits)),
    pending && h("p.pending", h("strong", pending)),
    run.children && children(run),
    run.reason && reason(run),
    notes.length > 0 && h("p.muted", notes.join(" ")),
    !pending && run.suggested_retry && suggestion(run.suggested_retry),
    run.traceback && traceback(run.traceback, true),
    listed.length > 0 && h("ul.waits", listed.slice(0, MAX_WAITS).map(waitItem)),
    listed.length > MAX_WAITS && moreWaits(run, listed.slice(MAX_WAITS)),
    run.unhandled.length > 0 && h("ul.waits.unhandled", run.unhandled.map(unhandledItem)),
  );
}

const isForRun = (wait) => wait?.kind === "child" || wait?.kind === "entity";
const isHalted = (wait) => isForRun(wait) && wait.reason !== null;

/** What it has been asked to do, and has yet to. */
function pendingChanges(run) {
  const asked = run.pending_changes.join(", then ");
  const queued = asked && `Pending: ${asked}. That takes effect when an engine starts.`;
  if (!isCancelling(run) || !OPEN.includes(statusToCome(run))) return queued;
  const cancel = !run.pending_changes.includes("cancel") && "Pending: cancel.";
  const when = CANCEL_PENDING[statusToCome(run)] ?? (cancel && "It has not ended yet.");
  return [queued, cancel, when].filter(Boolean).join(" ");
}

/** A stall's reason ends in advice on how to go on, which a cancel or a terminate has outdated. */
function reason(run) {
  const text = h("p.reason", run.reason);
  const isStopping = isCancelling(run) || run.pending_changes.includes("terminate");
  if (run.status !== "stalled" || !isStopping) return text;
  const note = h("p.muted", "This was written before the run was asked to stop.");
  return h("details.earlier-reason", h("summary", "Why it stalled"), note, text);
}

const childrenAddress = ({ id, started_at }, status) =>
  href("runs", { parent: id, started_after: started_at, status });

function children(run) {
  const { counts, troubled, has_more } = run.children;
  const item = ({ id, status, reason }) =>
    h(
      "li",
      { key: id },
      h("div.wait", h("span.kind.child", "child"), runLink(id), badge(status)),
      reason && h("p.reason", reason),
    );
  const chip = ([status, number]) =>
    h(
      "a.chip",
      { key: status, href: childrenAddress(run, status) },
      `${count(number)} ${statusName(status)}`,
    );
  return [
    troubled.length > 0 && h("ul.troubled.waits", troubled.map(item)),
    h(
      "div.children.chips",
      h("a", { href: childrenAddress(run) }, has_more ? "The newest children" : "Children"),
      Object.entries(counts).map(chip),
    ),
  ];
}

function moreWaits(run, waits) {
  const text = `And ${count(waits.length)} more.`;
  const hasChildren = run.children && waits.some((wait) => wait.kind === "child");
  const link = h("a", { href: childrenAddress(run, OPEN.join(",")) }, text);
  return h("p.muted", hasChildren ? link : text);
}

function suggestion({ from_seq, command, repeats }) {
  const again = repeats.length > 0 ? "It may take these steps again:" : "It repeats no step.";
  return h(
    "div.suggestion",
    h("p", `If the new code is right, retry from event ${from_seq}. ${again}`),
    repeats.length > 0 && h("ul", repeats.map((step) => h("li", { key: step }, step))),
    h("pre", command),
  );
}

function unhandledItem({ kind, name, reason, seq, count: times }) {
  return h(
    "li",
    { key: `${kind} ${name} ${seq} ${reason}` },
    h(
      "div.wait",
      h(`span.kind.${kind}`, kind),
      h("strong", name),
      h("span.fact.bad", "unhandled"),
      seq !== null && h("span.fact", `event ${seq}`),
      times > 1 && h("span.fact", `${count(times)} times`),
    ),
    h("p.reason", reason),
  );
}

function headline(run, [first, ...others]) {
  if (run.status === "queued")
    return first.kind === "queue" ? `Waiting for a place in ${first.name}` : "Delayed";
  if (run.status !== "running") return [`${ENDINGS[run.status]} `, moment(run.since)];
  if (run.tree) return `Supervising ${childCount(run.tree)}`;
  if (!first) return run.engine_running ? "Running" : "Waiting for an engine";
  if (first.last_failure) return `Retrying ${first.name} after a failure`;
  if (isHalted(first)) return `Held up by ${first.name}: ${first.reason}`;
  if (first.kind === "nif") return `Waiting in the NIF ${first.name}`;
  const more = others.filter((each) => each.kind !== "timeout").length;
  const what = [KINDS[first.kind] ?? first.kind, first.name].filter(Boolean).join(" ");
  return `Waiting for ${what}${more ? ` and ${count(more)} more` : ""}`;
}

function childCount({ children, more }) {
  const number = children.length + more;
  return `${count(number)} ${number === 1 ? "child" : "children"}`;
}

/** It opens at its end, where the error is. */
function traceback(text, open) {
  const box = h("div.from-end", { tabindex: 0 }, h("pre", text.trimEnd()));
  return h("details.traceback", { open }, h("summary", "Traceback"), box);
}

function waitItem(wait, place) {
  const overdue = wait.due_at && new Date(wait.due_at) < now() - 2000;
  const due = DUE[wait.kind] ?? "fires";
  const held = wait.held_by.join(", ");
  const facts = [
    ["for ", moment(wait.since, roughly(now() - new Date(wait.since)))],
    held && `an undo that starts once ${held} has stopped`,
    !held && wait.attempt && `attempt ${wait.attempt}${wait.due_at ? " failed" : ""}`,
    wait.kind === "activity" && wait.queue && ["in ", queueLink(wait.queue)],
    wait.payload_type && ["payload ", h("code", wait.payload_type)],
    wait.group && `group ${wait.group}`,
    wait.priority !== 0 && `priority ${wait.priority}`,
    wait.due_at &&
      h(overdue ? "span.bad" : "span", overdue ? "was due " : `${due} `, moment(wait.due_at)),
    wait.last_heartbeat !== null &&
      `heartbeat ${show(wait.last_heartbeat).slice(0, HEARTBEAT_CHARACTERS)}`,
  ].filter(Boolean);
  return h(
    "li",
    { key: `${wait.kind} ${wait.name} ${wait.since}` },
    h(
      "div.wait",
      h(`span.kind.${wait.kind}`, wait.kind),
      wait.name && (isForRun(wait) ? runLink(wait.name) : h("strong", wait.name)),
      facts.map((each) => h("span.fact", each)),
    ),
    wait.reason && h("p", `It waits because ${wait.reason}.`),
    wait.last_failure && h("p.reason", wait.last_failure),
    wait.last_traceback && traceback(wait.last_traceback, place === 0),
  );
}
