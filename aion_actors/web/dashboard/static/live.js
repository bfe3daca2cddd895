// Asking again and again, at a pace that the server can afford.

import { holdingPlace } from "./dom.js";

const USUAL_MILLISECONDS = 1000;
const BUSY_MILLISECONDS = 200;
const HIDDEN_MILLISECONDS = 30_000;
const LONGEST_MILLISECONDS = 60_000;
const LONGEST_AFTER_FAILURE_MILLISECONDS = 8000;
// However slow the answers, a poll keeps the server busy for a tenth of the time at most.
const REST_FACTOR = 9;

const polls = new Set();
let frozen = false;
let lastDialogAt = 0;

export function restAfter(tookMilliseconds, failures, hidden, busy = false) {
  if (hidden) return Math.max(HIDDEN_MILLISECONDS, restAfter(tookMilliseconds, failures, false));
  if (failures)
    return Math.min(USUAL_MILLISECONDS * 2 ** failures, LONGEST_AFTER_FAILURE_MILLISECONDS);
  return Math.min(
    Math.max(busy ? BUSY_MILLISECONDS : USUAL_MILLISECONDS, tookMilliseconds * REST_FACTOR),
    LONGEST_MILLISECONDS,
  );
}

/**
 * Calls `load`, then `show` with its answer or `fail` with its error, until it is stopped.
 * It asks again sooner after an answer that `isBusy`.
 */
export class Poll {
  #timer;
  #loading = false;
  #outdated = false;
  #failures = 0;
  #warm = false;

  constructor(load, show, fail, isBusy = () => false) {
    Object.assign(this, { load, show, fail, isBusy });
    polls.add(this);
    queueMicrotask(() => this.refresh());
  }

  /** An answer that is on its way was asked for too early, and is dropped. */
  async refresh() {
    this.#outdated = this.#loading;
    if (this.#loading || !polls.has(this)) return;
    clearTimeout(this.#timer);
    this.#loading = true;
    const began = performance.now();
    const [outcome] = await Promise.allSettled([this.load()]);
    this.#loading = false;
    if (!polls.has(this)) return;
    if (this.#outdated) return this.refresh();
    const failed = outcome.status === "rejected";
    this.#failures = failed ? this.#failures + 1 : 0;
    // Neither filling the server's caches nor typing a token says how slow the next answer will be.
    const took = this.#warm && began > lastDialogAt ? performance.now() - began : 0;
    this.#warm = true;
    const busy = !failed && this.isBusy(outcome.value);
    const rest = restAfter(took, this.#failures, document.hidden, busy);
    this.#timer = setTimeout(() => frozen || this.refresh(), rest);
    if (failed) this.fail(outcome.reason);
    else holdingPlace(() => this.show(outcome.value));
  }

  /** As `refresh`, but an answer that is on its way will do. */
  hurry() {
    if (!this.#loading) this.refresh();
  }

  stop() {
    clearTimeout(this.#timer);
    polls.delete(this);
  }
}

document.addEventListener("close", () => (lastDialogAt = performance.now()), true);

export function refreshAll() {
  for (const poll of polls) poll.refresh();
}

export const isFrozen = () => frozen;

export function freeze(wanted) {
  frozen = wanted;
  if (!frozen) refreshAll();
}

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !frozen) for (const poll of polls) poll.hurry();
});
