// Saying whether the page is live, and when the server or the engine is down.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { clock, plural, roughly } from "./format.js";
import { Poll, afterEachPoll, freeze, isFrozen, standing } from "./live.js";
import { isAskingForToken } from "./token.js";

const BEHIND_MILLISECONDS = 5000;
const REDRAW_MILLISECONDS = 500;

const pulse = document.getElementById("pulse");
const outage = document.getElementById("outage");
let reported = { kind: "waiting", label: "Connecting" };

const report = (state) => void (reported = state);

/** A healthy server is not enough for "Live": every part of the page has to be up to date. */
function present(healthPoll) {
  const { silence, shownAt, askedAt } = standing();
  const since = `What you see is from ${clock(shownAt)}.`;
  if (silence) {
    const label = healthPoll.silence ? "Offline" : "Behind";
    return { kind: "down", label, headline: silence.message, detail: `${since} Trying again.` };
  }
  const age = Date.now() - shownAt;
  if (age < BEHIND_MILLISECONDS || isAskingForToken()) return reported;
  const behind = { ...reported, kind: "ill", label: `${roughly(age)} behind` };
  if (Date.now() - askedAt < BEHIND_MILLISECONDS) return behind;
  return { ...behind, headline: "The server is slow to answer.", detail: since };
}

function draw(state) {
  pulse.className = isFrozen() ? "waiting" : state.kind;
  pulse.setAttribute("aria-pressed", isFrozen());
  patch(pulse, isFrozen() ? "Frozen" : state.label);
  outage.hidden = !state.headline;
  outage.className = state.kind;
  patch(outage, h("strong", state.headline), " ", state.detail);
  document.body.classList.toggle("stale", state.kind === "down");
}

function answered(health) {
  if (health.ok && health.unowned_shards) {
    const headline = `No node owns ${plural(health.unowned_shards, "shard")}.`;
    const detail = "The runs there wait until one takes over.";
    return report({ kind: "ill", label: "Degraded", headline, detail });
  }
  if (health.ok && health.refused_messages) {
    const headline = `The engine has refused ${plural(health.refused_messages, "outbox message")}.`;
    const detail = "The command aion outbox says why, and can resend or discard each.";
    return report({ kind: "ill", label: "Live", headline, detail });
  }
  if (health.ok) return report({ kind: "up", label: "Live" });
  // Without the token, that is all that is told.
  if (!("engine_running" in health)) return report({ kind: "ill", label: "Unwell" });
  if (health.engine_running) {
    const headline = "The engine is in trouble.";
    return report({ kind: "ill", label: "Unwell", headline, detail: health.problem });
  }
  if (health.unowned_shards === null) {
    const headline = "The store cannot be read.";
    return report({ kind: "ill", label: "No store", headline, detail: health.problem });
  }
  const detail =
    "No run makes progress and no schedule ticks until one starts. Signals are kept for it.";
  const other = health.problem !== "no engine is running" && health.problem;
  report({
    kind: "ill",
    label: "No engine",
    headline: "No engine is running.",
    detail: other || detail,
  });
}

function failed(error) {
  report({ kind: "down", label: "Offline", headline: error.message, detail: "Trying again." });
}

export function watchHealth() {
  const poll = new Poll(() => get("health"), answered, failed);
  const redraw = () => draw(present(poll));
  afterEachPoll(redraw);
  setInterval(redraw, REDRAW_MILLISECONDS);
  pulse.onclick = () => {
    freeze(!isFrozen());
    redraw();
  };
}
