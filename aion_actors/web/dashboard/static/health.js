// Saying whether the page is live, and when the server or the engine is down.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { local, plural } from "./format.js";
import { Poll, freeze, isFrozen, refreshAll } from "./live.js";

const pulse = document.getElementById("pulse");
const outage = document.getElementById("outage");
let state = { kind: "waiting", label: "Connecting" };
let heardAt = null;

function show(next) {
  const recovered = state.kind === "down" && next.kind !== "down";
  state = next;
  pulse.className = isFrozen() ? "waiting" : state.kind;
  pulse.setAttribute("aria-pressed", isFrozen());
  patch(pulse, isFrozen() ? "Frozen" : state.label);
  outage.hidden = !state.headline;
  outage.className = state.kind;
  patch(outage, h("strong", state.headline), " ", state.detail);
  document.body.classList.toggle("stale", state.kind === "down");
  if (recovered) refreshAll();
}

function answered(health) {
  heardAt = Date.now();
  if (health.ok && health.unowned_shards) {
    const headline = `No node owns ${plural(health.unowned_shards, "shard")}.`;
    const detail = "The runs there wait until one takes over.";
    return show({ kind: "ill", label: "Degraded", headline, detail });
  }
  if (health.ok && health.refused_messages) {
    const headline = `The engine has refused ${plural(health.refused_messages, "outbox message")}.`;
    const detail = "The command aion outbox says why, and can resend or discard each.";
    return show({ kind: "ill", label: "Live", headline, detail });
  }
  if (health.ok) return show({ kind: "up", label: "Live" });
  // Without the token, that is all that is told.
  if (!("engine_running" in health)) return show({ kind: "ill", label: "Unwell" });
  if (health.engine_running) {
    const headline = "The engine is in trouble.";
    return show({ kind: "ill", label: "Unwell", headline, detail: health.problem });
  }
  if (health.unowned_shards === null) {
    const headline = "The store cannot be read.";
    return show({ kind: "ill", label: "No store", headline, detail: health.problem });
  }
  const detail =
    "No run makes progress and no schedule ticks until one starts. Signals are kept for it.";
  const other = health.problem !== "no engine is running" && health.problem;
  show({
    kind: "ill",
    label: "No engine",
    headline: "No engine is running.",
    detail: other || detail,
  });
}

function failed(error) {
  const age = heardAt ? `What you see is from ${local(heardAt).slice(11, 19)}. ` : "";
  show({ kind: "down", label: "Offline", headline: error.message, detail: `${age}Trying again.` });
}

export function watchHealth() {
  new Poll(() => get("health"), answered, failed);
  pulse.onclick = () => {
    freeze(!isFrozen());
    show(state);
  };
}
