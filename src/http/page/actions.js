// What operators have changed.

import * as api from "./api.js";
import { h } from "./dom.js";
import { empty, heading, moment, place, table } from "./parts.js";
import { href } from "./routes.js";
import { shortened } from "./text.js";

/** @import { Audit, View } from "./shapes.js" */

/** @type {View} */
export async function actions(_query, _boxes, signal) {
  const recent = await api.actions(signal);
  return [
    heading("Operator actions"),
    h("p.lead", {}, `The latest ${api.PAGE_SIZE}. The view `, h("code", {}, "postbox.operator_actions"), " has all."),
    recent.length > 0 ? actionTable(recent) : empty("Nobody has changed anything yet"),
  ];
}

/** @param {Audit[]} audits */
export function actionTable(audits) {
  const link = (/** @type {Audit} */ { message_id }) =>
    message_id && h("a", { href: href("message", { message_id }) }, shortened(message_id, 80));
  return table("Operator actions", audits, (audit) => `${audit.at} ${audit.message_id}`, [
    ["When", "short", (audit) => moment(audit.at)],
    ["Action", "short", (audit) => audit.action],
    ["Message id", "id", link],
    ["Tenant", "name", (audit) => audit.tenant && shortened(audit.tenant, 80)],
    ["Where", "place", (audit) => `${place(audit)}${audit.side === "quarantine" ? ", quarantine" : ""}`],
    ["Who", "name", (audit) => [audit.actor, h("span.muted", {}, ` as ${audit.role}`)]],
  ]);
}
