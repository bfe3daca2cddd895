// Asking before a change, and saying what came of it.

import { h, patch } from "./dom.js";

const TOAST_MILLISECONDS = 6000;
const dismissals = new Set();
let toastTimer;

export function toast(...message) {
  const element = document.getElementById("toast");
  patch(element, message);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(element), TOAST_MILLISECONDS);
}

export function field(label, input, hint) {
  return h("label.field", h("span", label), input, hint && h("small", hint));
}

/** For when what they ask about is no longer on the page. */
export function dismissDialogs() {
  for (const dialog of dismissals) dialog.close();
}

/** Stays open, with all that was typed, until `submit` succeeds or the reader backs out. */
export function ask({ title, text, fields, problem, verb, danger, dismissible = true, submit }) {
  const error = h("p.error", { role: "alert" }, problem);
  const confirm = h(danger ? "button.primary.danger" : "button.primary", verb);
  const back =
    dismissible && h("button", { type: "button", onclick: () => dialog.close() }, "Back");
  const form = h("form", h("h2", title), h("p", text), fields, error, h("footer", back, confirm));
  const dialog = h("dialog", { "aria-label": title }, form);
  let done = false;

  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    patch(error);
    try {
      await submit(Object.fromEntries(new FormData(form)));
      done = true;
      dialog.close();
    } catch (failure) {
      if (dialog.open) patch(error, failure.message);
      else toast(failure.message);
    }
    confirm.disabled = false;
    if (dialog.open) confirm.focus();
  };
  document.body.append(dialog);
  dialog.showModal();
  if (dismissible) dismissals.add(dialog);
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (!done && !dismissible) return dialog.showModal();
      dismissals.delete(dialog);
      dialog.remove();
      resolve();
    };
  });
}
