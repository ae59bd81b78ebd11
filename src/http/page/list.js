// The pending, dead or quarantined messages of an inbox or outbox, a page at a time.

import * as api from "./api.js";
import { changeButtons } from "./changes.js";
import { h } from "./dom.js";
import { groupName } from "./groups.js";
import { badge, empty, heading, place, table } from "./parts.js";
import { href, messageHref } from "./routes.js";
import { duration, shortened } from "./text.js";

/** @import { Entry, View } from "./shapes.js" */

/** @type {Record<string, string>} */
const TITLES = { pending: "Pending", dead: "Dead", quarantine: "Quarantined" };

/** @type {View} */
export async function list({ state, side = "inbox", name, group, after }, _boxes, signal) {
  const wanted = { state, side, name, group };
  const entries = await api.entries({ ...wanted, after }, signal);
  const title = `${TITLES[state]} in ${place(wanted)}`;
  const subject = group === undefined ? title : `${groupName(group)}, in ${place(wanted)}`;
  const conflict = state === "quarantine" && group === "conflict";
  const last = entries.at(api.PAGE_SIZE - 1);
  return [
    heading(title, entries.length > 0 && changeButtons(wanted, subject, { conflict, suffix: " all" })),
    h("p.lead", {}, group === undefined ? "Oldest first." : ["Oldest first, with ", h("code", {}, groupName(group))]),
    entries.length > 0 ? entryTable(entries) : empty(after ? "No more messages" : "No messages here"),
    h(
      "nav.pages",
      { "aria-label": "Pages" },
      after && h("a", { "data-key": "first", href: href("list", wanted) }, "First page"),
      last && h("a", { "data-key": "next", href: href("list", { ...wanted, after: last.id }) }, "Next page"),
    ),
  ];
}

/** @param {Entry[]} entries */
function entryTable(entries) {
  const label = (/** @type {string?} */ text) => text && shortened(text, 80);
  const reason = (/** @type {Entry} */ entry) => [entry.reason, entry.detail].filter(Boolean).join(": ").trim();
  const isQuarantine = entries[0].side === "quarantine";
  return table("Messages", entries, (entry) => String(entry.id), [
    ["Message id", "id", (entry) => h("a", { href: messageHref(entry) }, label(entry.message_id) ?? "(no id)")],
    ["State", "short", (entry) => badge(entry.state)],
    ["Tenant", "name", (entry) => label(entry.tenant)],
    ["Key", "name", (entry) => label(entry.ordering_key)],
    [isQuarantine ? "Copies" : "Attempts", "number", (entry) => (isQuarantine ? entry.copies : entry.attempts)],
    ["Age", "number", (entry) => duration(entry.age_seconds)],
    ["Reason", "error", (entry) => shortened(reason(entry).split("\n")[0], 160)],
  ]);
}
