// The API's token, which is kept for as long as the tab is open.

import { ask, field } from "./dialog.js";
import { h } from "./dom.js";

// Two apps can share an origin, under different prefixes.
const KEY = `aion-token ${location.pathname}`;
let kept = null;
let asking = null;

try {
  kept = sessionStorage.getItem(KEY);
} catch {
  // Where storage is forbidden, the token lasts until a reload.
}

export const token = () => kept;
export const isAskingForToken = () => asking !== null;

/** Every call that is refused meanwhile waits for the same answer. */
export function askForToken(wasRefused) {
  asking ??= ask({
    title: "This server needs its token",
    text: "It is the one that the server was started with. It is kept until you close this tab.",
    fields: field("Token", h("input", { name: "token", type: "password", required: true })),
    problem: wasRefused && "The server refused that token.",
    verb: "Continue",
    dismissible: false,
    submit(values) {
      const typed = values.token.trim();
      if (!/^[ -~]+$/.test(typed)) throw new Error("A token has only ASCII characters.");
      kept = typed;
      try {
        sessionStorage.setItem(KEY, kept);
      } catch {
        // As above.
      }
    },
  }).finally(() => (asking = null));
  return asking;
}
