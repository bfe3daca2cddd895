// The buttons that change every run that passes the filters. Each counts them, and asks first.

import { get, post } from "./api.js";
import { ask, toast } from "./dialog.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { OPEN, reason, signalForm } from "./run-actions.js";

const ENDED = ["failed", "timed_out", "terminated", "cancelled", "completed"];
const UNFIT = "ended, or entities that the filter does not name";
const PATIENCE_MILLISECONDS = 3_600_000;

const ACTIONS = [
  {
    verb: "Retry",
    statuses: ["stalled", "failed"],
    text: "Each goes on from where it went wrong, and keeps the work that it had done.",
    done: "Retried",
    unfit: "not failed or stalled",
  },
  {
    verb: "Signal",
    statuses: OPEN,
    text: "Each gets the signal once, even if you have to send it again from this dialog.",
    done: "Signalled",
    form: () => signalForm({ waiting_for: [] }),
  },
  {
    verb: "Cancel",
    statuses: OPEN,
    text: "Cancelled is raised in the code of each, which can clean up and undo its steps.",
    done: "Asked to cancel",
    danger: true,
    form: reason,
  },
  {
    verb: "Terminate",
    statuses: OPEN,
    text: "They end at once. None of their code runs, so nothing is cleaned up or undone.",
    done: "Terminated",
    danger: true,
    form: reason,
  },
  {
    verb: "Delete",
    statuses: ENDED,
    text: "All that is stored of those that have ended is removed, for good.",
    done: "Deleted",
    unfit: "still open",
    danger: true,
  },
];

const runs = (number) => `${count(number)} ${number === 1 ? "run" : "runs"}`;

/** `filters` gives the present ones. With no `statuses` chosen, every action is offered. */
export function bulkButtons(filters, statuses) {
  const applies = (action) =>
    !statuses.length || statuses.some((each) => action.statuses.includes(each));
  const button = (action) =>
    h(
      action.danger ? "button.danger" : "button",
      { key: action.verb, onclick: (event) => confirm(action, filters(), event.target) },
      `${action.verb} all`,
    );
  return h("header", h("div.actions", ACTIONS.filter(applies).map(button)));
}

/** The form may hold other filters, which have been typed and not yet applied. */
function inForce(filters) {
  const shown = Object.entries(filters).flatMap(([name, values]) =>
    values.filter(Boolean).map((value) => `${name.replace("_", " ")}: ${value}`),
  );
  return h("p", h("strong", shown.join(" · ")));
}

async function confirm({ verb, text, done, danger, form, unfit = UNFIT }, filters, button) {
  const path = verb.toLowerCase();
  const address = location.hash;
  let preview;
  if (button.ariaDisabled) return;
  // A button that is really disabled would lose the focus.
  button.ariaDisabled = true;
  try {
    preview = await get("api/bulk/preview", { ...filters, verb: path }, PATIENCE_MILLISECONDS);
  } catch (failure) {
    return toast(failure.message);
  } finally {
    button.ariaDisabled = null;
  }
  if (location.hash !== address) return;
  const leftOut = preview.left_out ? ` Left out: ${runs(preview.left_out)}, ${unfit}.` : "";
  if (!preview.count) return toast(`No run to ${path}.${leftOut}`);
  const { fields, body } = form?.() ?? {};
  return ask({
    title: `${verb} all that match`,
    text: text + leftOut,
    fields: [inForce(filters), fields],
    verb: `${verb} ${runs(preview.count)}`,
    danger,
    async submit(values) {
      const query = { ...filters, as_of: preview.as_of };
      const result = await post(`api/bulk/${path}`, query, body?.(values), PATIENCE_MILLISECONDS);
      toast(
        `${done} ${runs(result.done)}.`,
        result.queued > 0 && ` ${count(result.queued)} queued until an engine starts.`,
        result.skipped > 0 && ` ${count(result.skipped)} skipped, having changed meanwhile.`,
        result.refused > 0 &&
          ` ${count(result.refused)} refused, such as: ${Object.values(result.refusals)[0]}`,
      );
    },
  });
}
