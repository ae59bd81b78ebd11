// Dead and quarantined messages, grouped by error.

import * as api from "./api.js";
import { changeButtons } from "./changes.js";
import { h } from "./dom.js";
import { badge, empty, heading, moment, place, table } from "./parts.js";
import { href } from "./routes.js";
import { counted, number } from "./text.js";

/** @import { Group, View } from "./shapes.js" */

/** The most that the API returns. */
const MAX_GROUPS = 200;

/** @type {View} */
export async function problems(_query, boxes, signal) {
  const groups = await api.groups(signal);
  const total = boxes.reduce((sum, box) => sum + box.dead + box.quarantined, 0);
  const unlisted = total - groups.reduce((sum, group) => sum + group.count, 0);
  const isCut = groups.length >= MAX_GROUPS && unlisted > 0;
  const rest = isCut ? ` Another ${counted(unlisted, "message")} can be reached from the overview.` : "";
  return [
    heading("Dead and quarantined"),
    h("p.lead", {}, `Grouped by the first line of the error, with # for each digit, largest first.${rest}`),
    groupTable(groups),
  ];
}

/** @param {string} reason */
export function groupName(reason) {
  return reason.trim() || "(an empty first line)";
}

/** @param {Group[]} groups */
export function groupTable(groups) {
  if (groups.length === 0) return empty("Nothing is dead or quarantined");
  const wanted = (/** @type {Group} */ { side, name, reason }) =>
    side === "quarantine"
      ? { state: "quarantine", side: "inbox", name, group: reason }
      : { state: "dead", side, name, group: reason };
  const buttons = (/** @type {Group} */ group) =>
    changeButtons(wanted(group), `${groupName(group.reason)}, in ${place(group)}`, {
      conflict: group.side === "quarantine" && group.reason === "conflict",
      suffix: " all",
    });
  return table("Groups", groups, (group) => JSON.stringify(wanted(group)), [
    ["Count", "number", (group) => number(group.count)],
    ["State", "short", (group) => badge(group.side === "quarantine" ? "quarantined" : "dead")],
    ["Error", "error", (group) => h("a", { href: href("list", wanted(group)) }, groupName(group.reason))],
    ["Where", "place", place],
    ["Latest", "short", (group) => moment(group.last_at)],
    ["Change", "change", buttons],
  ]);
}
