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
const watchers = [];
let frozen = false;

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
 * Gives a function that is told how long each answer took, and says what the next may take.
 * One slow answer says nothing of that: the server may have been stopped, or filling its caches.
 */
export function costEstimate() {
  let last = 0;
  return (took) => {
    const lesser = Math.min(took, last);
    last = took;
    return lesser;
  };
}

/**
 * Calls `load`, then `show` with its answer or `fail` with its error, until it is stopped.
 * `show` returns false if it has kept an older answer on the page.
 * It asks again sooner after an answer that `isBusy`.
 */
export class Poll {
  /** The address for which an answer or an error is on the page, and when that came. */
  shownFor = null;
  shownAt = Date.now();
  /** When the request that is on its way was sent. */
  askedAt = null;
  /** The error, if the last request got no answer. */
  silence = null;
  #timer;
  #outdated = false;
  #failures = 0;
  #cost = costEstimate();

  constructor(load, show, fail, isBusy = () => false) {
    Object.assign(this, { load, show, fail, isBusy });
    polls.add(this);
    queueMicrotask(() => this.refresh());
  }

  /** An answer that is on its way was asked for too early, and is dropped. */
  async refresh() {
    this.#outdated = this.askedAt !== null;
    if (this.#outdated || !polls.has(this)) return;
    clearTimeout(this.#timer);
    const began = (this.askedAt = Date.now());
    const [{ status, value, reason }] = await Promise.allSettled([this.load()]);
    this.askedAt = null;
    if (!polls.has(this)) return;
    if (this.#outdated) return this.refresh();
    const failed = status === "rejected";
    const wasSilent = this.silence !== null;
    this.silence = failed && reason.type === "Unreachable" ? reason : null;
    this.#failures = failed ? this.#failures + 1 : 0;
    const busy = !failed && this.isBusy(value);
    const rest = restAfter(this.#cost(Date.now() - began), this.#failures, document.hidden, busy);
    this.#timer = setTimeout(() => frozen || this.refresh(), rest);
    // While the server is away, what it last said stays, unless that was about another address.
    let isKept = this.silence !== null && this.shownFor === location.hash;
    if (!failed) holdingPlace(() => (isKept = this.show(value) === false));
    else if (!isKept) this.fail(reason);
    if (!isKept) [this.shownFor, this.shownAt] = [location.hash, Date.now()];
    if (wasSilent && !this.silence) for (const poll of polls) if (poll.silence) poll.hurry();
    for (const watcher of watchers) watcher();
  }

  /** As `refresh`, but an answer that is on its way will do. */
  hurry() {
    if (this.askedAt === null) this.refresh();
  }

  stop() {
    clearTimeout(this.#timer);
    polls.delete(this);
  }
}

/** Has `watcher` called whenever a poll has had an answer or an error. */
export const afterEachPoll = (watcher) => watchers.push(watcher);

/** How the worst of the polls stands. The times are those of the oldest answer and request. */
export function standing() {
  const all = [...polls];
  return {
    silence: all.find((poll) => poll.silence)?.silence,
    shownAt: Math.min(...all.map((poll) => poll.shownAt)),
    askedAt: Math.min(...all.map((poll) => poll.askedAt ?? Infinity)),
  };
}

export const isFrozen = () => frozen;

export function freeze(wanted) {
  frozen = wanted;
  if (!frozen) for (const poll of polls) poll.refresh();
}

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !frozen) for (const poll of polls) poll.hurry();
});
