// Pieces that several views share.

import { h } from "./dom.js";
import { time } from "./text.js";

/** @import { Child, Children } from "./dom.js" */

/** @type {Record<string, string>} */
const TONES = { dead: "bad", quarantined: "warn", waiting: "warn", held: "warn", paused: "warn", done: "good" };

/**
 * @param {string} word
 * @param {string} tone
 */
export function badge(word, tone = TONES[word] ?? "plain") {
  return h(`span.badge.${tone}`, {}, word);
}

/**
 * Quarantine belongs to an inbox.
 * @param {{side?: string, name?: string}} where
 */
export function place({ side, name }) {
  return [side === "outbox" ? "outbox" : "inbox", name].filter(Boolean).join(" ");
}

/**
 * @param {Child} title
 * @param {Children} beside
 */
export function heading(title, ...beside) {
  return h("header.heading", {}, h("h1", {}, title), beside);
}

/**
 * @param {string} title
 * @param {Child} [advice]
 */
export function empty(title, advice) {
  return h("div.empty", {}, h("strong", {}, title), advice && h("p", {}, advice));
}

/** @param {string} timestamp */
export function moment(timestamp) {
  return h("time", { datetime: timestamp }, time(timestamp));
}

/**
 * Text with its lines. It can scroll, so the keyboard has to reach it.
 * @param {string} label
 * @param {Child} content
 */
export function block(label, content) {
  return h("pre", { tabindex: 0, role: "group", "aria-label": label }, content);
}

/**
 * @template Row
 * @param {string} label
 * @param {Row[]} rows
 * @param {(row: Row) => string} key
 * @param {[heading: string, style: string, cell: (row: Row) => Child][]} columns
 */
export function table(label, rows, key, columns) {
  const cells = (/** @type {Row} */ row) =>
    columns.map(([title, style, cell]) => h(`td.${style}`, { "data-label": title }, cell(row)));
  return h(
    "table",
    { "aria-label": label, "data-key": label },
    h("thead", {}, h("tr", {}, columns.map(([title, style]) => h(`th.${style}`, { scope: "col" }, title)))),
    h("tbody", {}, rows.map((row) => h("tr", { "data-key": key(row) }, cells(row)))),
  );
}
