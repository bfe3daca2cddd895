// The buttons that change a run. Each asks first.

import { href } from "./address.js";
import { post } from "./api.js";
import { ask, dismissDialogs, field, toast } from "./dialog.js";
import { h, patch } from "./dom.js";
import { withTyped } from "./json.js";

export const OPEN = ["queued", "running", "paused", "stalled"];
const ENDED = ["completed", "failed", "cancelled", "terminated", "timed_out"];
const MAX_SUGGESTIONS = 12;

export const reason = () => ({
  fields: field(
    "Reason",
    h("input", { name: "reason", autocomplete: "off" }),
    "Optional. It is kept in the history.",
  ),
  body: (values) => ({ reason: values.reason || null }),
});

const ACTIONS = [
  {
    verb: "Retry",
    path: "retry",
    statuses: ["stalled", "failed", "cancelled", "terminated", "timed_out"],
    urged: ["stalled", "failed"],
    text: "It goes on from where it went wrong, and keeps the work that it had done.",
    done: "Retried.",
    form: retryForm,
  },
  {
    verb: "Resume",
    path: "resume",
    statuses: ["paused"],
    urged: ["paused"],
    text: "It handles what has arrived meanwhile, in order.",
    done: "Resumed.",
  },
  {
    verb: "Signal",
    address: "api/dashboard/signals",
    statuses: OPEN,
    text: "The signal is stored, and the run takes it when its code asks for that name.",
    done: "Signal sent.",
    form: signalForm,
    needs: (run, chart) => chart?.takes_signals ?? true,
  },
  {
    verb: "Fork",
    path: "fork",
    statuses: [...OPEN, ...ENDED],
    text: "A new run inherits its steps, and takes the rest with today's code and new idempotency keys. This one is untouched.",
    done: "Forked.",
    form: forkForm,
    opensAnswer: true,
    needs: (run, chart) => !chart?.is_entity && run.workflow_type !== "aion.supervisor",
  },
  {
    verb: "Discard",
    what: "message",
    path: "discard",
    statuses: OPEN,
    needs: (run) => run.unhandled.length > 0,
    text: "The run goes on without it. An update that has begun is cancelled, and its caller is told.",
    done: "Discarded.",
    danger: true,
    form: discardForm,
  },
  {
    verb: "Pause",
    path: "pause",
    statuses: ["queued", "running"],
    text: "It takes no step until it is resumed. Attempts under way, and its children, go on.",
    done: "Paused.",
  },
  {
    verb: "Cancel",
    path: "cancel",
    statuses: OPEN,
    needs: (run) => !isCancelling(run),
    text: "Cancelled is raised in its code, which can clean up and undo its steps. A stalled or paused run does that only once it goes on.",
    done: "Asked to cancel.",
    danger: true,
    form: reason,
  },
  {
    verb: "Terminate",
    path: "terminate",
    statuses: OPEN,
    text: "It ends at once. None of its code runs, so nothing is cleaned up or undone.",
    done: "Terminated.",
    danger: true,
    form: reason,
  },
];

export const isCancelling = (run) => run.cancel_requested || run.pending_changes.includes("cancel");

/** The status that the changes which wait for an engine will give it, so a pause can be undone. */
export function statusToCome({ status, pending_changes }) {
  if (pending_changes.includes("terminate")) return null;
  const last = pending_changes.findLast((each) => each !== "cancel");
  if (!last || status === "stalled") return status;
  return last === "pause" ? "paused" : "running";
}

/** `chart` is the run's timeline, once that has come. It says what kind of run this is. */
export function actionButtons(run, chart, changed) {
  const applies = ({ statuses, needs = () => true }) =>
    statuses.includes(statusToCome(run)) && needs(run, chart);
  return ACTIONS.filter(applies).map((action) => {
    const look = action.urged?.includes(run.status) ? ".primary" : action.danger ? ".danger" : "";
    return h(
      `button${look}`,
      { key: action.verb, onclick: () => confirm(action, run, changed) },
      action.verb,
    );
  });
}

function confirm(action, run, changed) {
  const { verb, what = "run", path, text, done, danger, form, opensAnswer } = action;
  const { fields, body, check } = form?.(run) ?? {};
  return ask({
    title: `${verb} ${run.id}`,
    text,
    fields,
    verb: `${verb} ${what}`,
    danger,
    async submit(values) {
      const address = action.address ?? `api/runs/-/${path}`;
      // The id may be another run's by now, before the page has heard of that.
      const target = { id: run.id, started_at: run.started_at };
      const answer = await post(address, target, body?.(values)).catch((failure) => {
        // The page is about to start afresh, which would take away a message in the dialog.
        if (failure.type === "WorkflowNotFound") dismissDialogs();
        throw failure;
      });
      if (opensAnswer) location.hash = href("run", { id: answer.id });
      else changed();
      check?.(answer);
      toast(run.engine_running ? done : "Queued. It takes effect when an engine starts.");
    },
  });
}

function retryForm(run) {
  const required = !["stalled", "failed"].includes(run.status);
  const input = h("input", {
    name: "from",
    pattern: "[1-9][0-9]*",
    inputmode: "numeric",
    required,
    value: run.suggested_retry?.from_seq,
  });
  const hint = `${required ? "" : "Optional. "}Events from this number on are abandoned, and their steps are taken again.`;
  return {
    fields: field("Go back to event", input, hint),
    body: (values) => ({ from_seq: values.from ? Number(values.from) : null }),
  };
}

function forkForm(run) {
  const from = h("input", {
    name: "from",
    pattern: "[1-9][0-9]*",
    inputmode: "numeric",
    value: run.suggested_retry?.from_seq,
  });
  const id = h("input", { name: "fork", autocomplete: "off" });
  return {
    fields: [
      field("From event", from, "Optional. The steps before this event are inherited."),
      field("New id", id, "Optional."),
    ],
    body: (values) => ({
      from_seq: values.from ? Number(values.from) : null,
      id: values.fork || null,
    }),
  };
}

function discardForm(run) {
  const option = ({ kind, name, seq }) =>
    h("option", { value: seq }, `${kind} ${name}, event ${seq}`);
  return {
    fields: field("Message", h("select", { name: "seq" }, run.unhandled.map(option))),
    body: (values) => ({ seq: Number(values.seq) }),
  };
}

export function signalForm(run) {
  const awaited = run.waiting_for.filter((each) => each.kind === "signal");
  const names = [...new Set(awaited.map((each) => each.name))].slice(0, MAX_SUGGESTIONS);
  const name = h("input", { name: "name", required: true, autocomplete: "off", value: names[0] });
  const hint = h("span");
  function choose(chosen) {
    if (name.value !== chosen) name.value = chosen;
    const types = awaited.filter((each) => each.name === chosen).map((each) => each.payload_type);
    const wanted = types.length > 0 && types.every(Boolean) && [...new Set(types)].join(" or ");
    patch(hint, "JSON, sent as you type it.", wanted && [" The run awaits ", h("code", wanted), "."]);
  }
  name.oninput = () => choose(name.value);
  choose(name.value);
  const suggest = (each) => h("button.chip", { type: "button", onclick: () => choose(each) }, each);
  const payload = h("textarea", {
    name: "payload",
    rows: 5,
    spellcheck: "false",
    placeholder: "null",
  });
  // Sending the same again after a lost answer must not deliver it twice.
  const keys = new Map();
  return {
    fields: [
      field("Name", name),
      names.length > 0 && h("div.chips", h("span.muted", "It waits for"), names.map(suggest)),
      field("Payload", payload, hint),
    ],
    check({ misfit }) {
      if (!misfit) return;
      throw new Error(
        `The payload does not fit: ${misfit}. The run has set this signal aside, and lists it ` +
          "as unhandled until you discard it. Correct the payload to send another.",
      );
    },
    body(values) {
      const signal = JSON.stringify(values);
      if (!keys.has(signal))
        keys.set(signal, `dashboard-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`);
      return withTyped(
        { name: values.name, key: keys.get(signal) },
        "payload",
        values.payload.trim() || "null",
      );
    },
  };
}
