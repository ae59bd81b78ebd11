// The admin token: asked for when the sidecar wants one, and kept for this tab only.

import { byId } from "./dom.js";

const KEY = "postbox.token";
const dialog = byId("login", HTMLDialogElement);
const input = byId("token", HTMLInputElement);

/** @type {Promise<void>?} */
let asking = null;

export function token() {
  return sessionStorage.getItem(KEY);
}

/** Resolves when a new token is stored. */
export function askForToken() {
  asking ??= new Promise((resolve) => {
    byId("refused", HTMLElement).textContent = token() === null ? "" : "That token was refused.";
    sessionStorage.removeItem(KEY);
    dialog.returnValue = "";
    dialog.onclose = () => {
      // Nothing works without it, so Escape does not dismiss the question.
      if (dialog.returnValue !== "yes") return dialog.showModal();
      sessionStorage.setItem(KEY, input.value.trim());
      input.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}
