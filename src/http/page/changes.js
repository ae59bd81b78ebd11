// Retry, discard and pause: their buttons, the question before, and the result after.

import * as api from "./api.js";
import { byId, h } from "./dom.js";
import { place } from "./parts.js";
import { refresh } from "./poll.js";
import { counted } from "./text.js";

/** @import { Status, Wanted } from "./shapes.js" */
/** @typedef {{verb: string, doing: string, done: string, action: string, as_new?: boolean}} Kind */

/** @type {Kind} */
const RETRY = { verb: "Retry", doing: "Retrying", done: "Retried", action: "retry" };
/** @type {Kind} */
const ADMIT = { verb: "Admit", doing: "Admitting", done: "Admitted", action: "retry", as_new: true };
/** @type {Kind} */
const DISCARD = { verb: "Discard", doing: "Discarding", done: "Discarded", action: "discard" };

const ACTOR_KEY = "postbox.actor";
const actor = byId("actor", HTMLInputElement);
actor.value = localStorage.getItem(ACTOR_KEY) ?? "";
actor.addEventListener("input", () => localStorage.setItem(ACTOR_KEY, actor.value));

/** What is under way, so that a second press does not repeat it. @type {Set<string>} */
const underWay = new Set();

/**
 * @param {Wanted} wanted one message if it has an `id`
 * @param {string} subject what the buttons act on, in words
 * @param {{conflict?: boolean, retry?: boolean, suffix?: string}} options
 */
export function changeButtons(wanted, subject, { conflict = false, retry = true, suffix = "" }) {
  /** @type {(kind: Kind, label: string, style: string) => HTMLElement} */
  const button = (kind, label, style) => {
    const onclick = () => once(JSON.stringify(wanted), () => change(kind, wanted, subject));
    return h(`button.${style}`, { "data-key": kind.verb, "aria-label": `${label}: ${subject}`, onclick }, label);
  };
  const retryLabel = wanted.state === "pending" ? `Retry${suffix && " waiting"} now` : `Retry${suffix}`;
  return h(
    "div.buttons",
    {},
    conflict ? button(ADMIT, `Admit${suffix} as new`, "plain") : retry && button(RETRY, retryLabel, "plain"),
    button(DISCARD, `Discard${suffix}`, "risky"),
  );
}

/** @param {Status} box */
export function pauseButton(box) {
  const [{ side, name }, paused, verb] = [box, !box.paused, box.paused ? "Resume" : "Pause"];
  const toggle = async () => {
    await api.pause({ side, name, paused, actor: actor.value });
    report("good", `${verb}d ${place(box)}, on every replica.`);
  };
  return h("button", { "aria-label": `${verb} ${place(box)}`, onclick: () => once(place(box), toggle) }, verb);
}

/**
 * @param {string} key
 * @param {() => Promise<void>} work
 */
async function once(key, work) {
  if (underWay.has(key)) return;
  underWay.add(key);
  try {
    await work();
  } catch (error) {
    report("bad", error instanceof Error ? error.message : String(error));
  } finally {
    underWay.delete(key);
    refresh();
  }
}

/**
 * @param {Kind} kind
 * @param {Wanted} wanted
 * @param {string} subject
 */
async function change(kind, wanted, subject) {
  const { action, as_new } = kind;
  const nothing = () => report("warn", `There is nothing to ${kind.verb.toLowerCase()} here now.`);
  let at_most;
  if (kind !== RETRY || wanted.id === undefined) {
    const { matched } = await api.change({ action, wanted, as_new, dry_run: true });
    if (matched === 0) return nothing();
    if (!(await confirmed(kind, matched, subject, consequence(kind, wanted)))) return;
    report("plain", `${kind.doing} ${counted(matched, "message")}…`, ["It goes on if you close this tab."]);
    // What cannot be undone stays within the count that was agreed to.
    if (kind !== RETRY) at_most = matched;
  }
  const tally = await api.change({ action, wanted, as_new, at_most, actor: actor.value });
  if (tally.matched === 0) return nothing();
  const copies = tally.duplicates > 0 ? `, of which ${tally.duplicates} had been accepted already` : "";
  const left = Object.entries(tally.left).map(([cause, count]) => `Left ${counted(count, "message")}: ${cause}.`);
  report(left.length > 0 ? "warn" : "good", `${kind.done} ${counted(tally.changed, "message")}${copies}.`, left);
}

/**
 * @param {Kind} kind
 * @param {Wanted} wanted
 */
function consequence(kind, { state, side }) {
  if (kind === ADMIT) return "Each enters as a new event, so its effect applies as well as the original's.";
  if (kind === RETRY) {
    if (state === "quarantine") return "Each goes through today's rules again. A conflict stays in quarantine.";
    return state === "dead" ? "Each gets a fresh set of attempts." : "Those that wait for a retry become due at once.";
  }
  if (state === "quarantine") return "Each is deleted from quarantine. This cannot be undone.";
  const fate = side === "outbox" ? "is never published" : "is never handled, and a redelivery stays a duplicate";
  return `Each ${fate}. Later messages of its key go on. This cannot be undone.`;
}

/**
 * @param {Kind} kind
 * @param {number} count
 * @param {string} subject
 * @param {string} warning
 * @returns {Promise<boolean>}
 */
function confirmed(kind, count, subject, warning) {
  const [dialog, proceed] = [byId("confirm", HTMLDialogElement), byId("proceed", HTMLButtonElement)];
  if (dialog.open) return Promise.resolve(false);
  byId("question", HTMLElement).textContent = `${kind.verb} ${counted(count, "message")}?`;
  byId("consequences", HTMLElement).replaceChildren(
    h("p.subject", {}, subject),
    h("p", {}, count === 1 ? warning.replace(/^Each/, "It") : warning),
    h("p.muted", {}, actor.value.trim() ? `Recorded as ${actor.value}.` : "Recorded without a name: you gave none."),
  );
  proceed.textContent = kind.verb;
  proceed.className = kind === RETRY ? "primary" : "danger";
  dialog.showModal();
  return new Promise((resolve) => {
    // `close` alone comes a frame late, and a quick key press would find the button still busy.
    dialog.onsubmit = (event) => resolve(event.submitter === proceed);
    dialog.oncancel = () => resolve(false);
    dialog.onclose = () => dialog.open || resolve(false);
  });
}

/**
 * @param {string} tone
 * @param {string} summary
 * @param {string[]} details
 */
function report(tone, summary, details = []) {
  const result = byId("result", HTMLElement);
  const dismiss = () => {
    result.replaceChildren();
    byId("view", HTMLElement).focus({ preventScroll: true });
  };
  const words = h("div", {}, h("strong", {}, summary), details.map((detail) => h("p", {}, detail)));
  result.replaceChildren(h(`div.notice.${tone}`, {}, words, h("button", { onclick: dismiss }, "Dismiss")));
}
