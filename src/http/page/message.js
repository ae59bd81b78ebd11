// Where a message is, why, and what has happened to it.

import { actionTable } from "./actions.js";
import * as api from "./api.js";
import { changeButtons } from "./changes.js";
import { h } from "./dom.js";
import { indented } from "./json.js";
import { badge, block, empty, heading, moment, place, table } from "./parts.js";
import { comparison, payload } from "./payload.js";
import { href, messageHref } from "./routes.js";
import { duration, shortened } from "./text.js";

/** @import { Child } from "./dom.js" */
/** @import { Status, Story, View } from "./shapes.js" */

const NOT_FOUND =
  "It has not arrived, its id has passed keep_ids, it was discarded, or it was an outbox message and has been " +
  "published. An id has to match whole, and letter case matters.";

/** @type {Record<string, string>} */
const QUARANTINE = {
  conflict: "It is kept from the application. It enters only if it is admitted as a new event.",
  missing_identity: "It lacks an id or a key that the config asks for. Fix the selectors, then retry.",
  invalid_identity: "A part of its identity is too long, or is not text.",
  forbidden_tenant: "Its sender may not send for this tenant.",
  too_large: "Its body is larger than max_size.",
  undecodable: "It cannot be decoded.",
};

/** @type {View} */
export async function message({ side, id, message_id }, boxes, signal) {
  const byRow = id === undefined ? null : await api.stories({ side, id }, signal);
  const isEnough = byRow && (byRow.stories.length > 0 || message_id === undefined);
  let trace = isEnough ? byRow : await api.stories({ message_id }, signal);
  // A pasted id often brings a space along.
  if (trace.stories.length + trace.actions.length === 0 && message_id && message_id !== message_id.trim()) {
    trace = await api.stories({ message_id: message_id.trim() }, signal);
  }
  const title = trace.stories.at(0)?.message_id ?? message_id;
  const others = isEnough && title && h("a", { href: href("message", { message_id: title }) }, "All with this id");
  const places = new Set(trace.stories.map((story) => `${story.state} in ${place(story)}`));
  const parts = [
    heading(title ? h("code", {}, shortened(title, 120)) : "A message without an id", others),
    trace.stories.length > 1 && h("p.lead", {}, `${trace.stories.length} messages: ${[...places].join("; ")}.`),
    trace.more && h("p.lead", {}, "More messages have this id. postbox show narrows them down by name or tenant."),
    trace.stories.length === 0 && empty("Not found", NOT_FOUND),
    ...trace.stories.map((story) => article(story, boxes)),
    trace.actions.length > 0 && h("section", {}, h("h2.section", {}, "Operator actions"), actionTable(trace.actions)),
  ];
  return parts.filter((part) => part !== false);
}

/**
 * @param {Story} story
 * @param {Status[]} boxes
 */
function article(story, boxes) {
  const { side, name, state, headers, properties, original } = story;
  const isPaused = boxes.some((box) => box.side === side && box.name === name && box.paused);
  const isPending = ["ready", "waiting", "held"].includes(state);
  const error = side === "quarantine" ? `${story.reason}: ${story.detail}` : story.reason;
  /** @type {(label: string, json: string?) => Child} */
  const fields = (label, json) =>
    h("div", {}, h("h3", {}, label), json && json !== "{}" ? block(label, indented(json)) : h("p.muted", {}, "None."));
  return h(
    "article.story",
    { "data-key": `${side} ${story.id}`, "aria-label": `${state} in ${place(story)}` },
    h("header.heading", {}, h("h2", {}, badge(state), ` in ${place(story)}`), buttons(story, isPending)),
    h("p.verdict", {}, verdict(story), isPending && isPaused && ` The ${side} is paused.`),
    error && h("div.failure", {}, block("Error", error)),
    original && comparison(original, story),
    facts(story),
    story.history.length > 0 && h("div.history", {}, h("h3", {}, "Failed attempts"), history(story)),
    !original && h("div.payload", {}, h("h3", {}, "Payload"), payload("Payload", story)),
    h("div.pair", {}, fields("Headers", headers), fields("Properties", properties)),
  );
}

/**
 * @param {Story} story
 * @param {boolean} isPending
 */
function buttons(story, isPending) {
  const { side, name, id, state } = story;
  if (state === "done" || state === "discarded") return null;
  const wanted = { state: side === "quarantine" ? side : isPending ? "pending" : "dead", side, name, id };
  return changeButtons(wanted, `${shortened(story.message_id ?? "A message without an id", 80)}, in ${place(story)}`, {
    conflict: side === "quarantine" && story.reason === "conflict",
    retry: !isPending || (state === "waiting" && (side === "inbox" || !!story.attempts)),
  });
}

/**
 * @param {Story} story
 * @returns {Child}
 */
function verdict({ side, state, behind, reason, original, due_at }) {
  if (behind) {
    const link = h("a", { href: messageHref({ side, ...behind }) }, shortened(behind.message_id, 120));
    return ["It is behind ", link, `, which has the same key and is ${behind.state}.`];
  }
  switch (state) {
    case "ready":
      return side === "inbox" ? "It waits for a worker, or a worker has it now." : "It waits to be published.";
    case "waiting":
      return ["It waits for a retry or a set time", due_at && [": ", moment(due_at)], "."];
    case "held":
      return "It is behind an earlier message of its key.";
    case "dead":
      return "It ran out of attempts or was rejected, and waits for an operator.";
    case "done":
      return "It was handled, and its effect is committed.";
    case "discarded":
      return "An operator discarded it. A redelivery counts as a duplicate.";
    default:
      return [QUARANTINE[reason ?? ""], reason === "conflict" && !original && " That original is no longer kept."];
  }
}

/** @param {Story} story */
function facts(story) {
  const arrival = [moment(story.created_at), h("span.muted", {}, ` ${duration(story.age_seconds)} ago`)];
  /** @type {[string, Child][]} */
  const all = [
    ["Message id", story.message_id],
    ["Tenant", story.tenant],
    ["Source", story.source],
    ["Revision", story.revision],
    ["Key", story.ordering_key],
    ["Type", story.message_type],
    ["Routing key", story.routing_key],
    [story.side === "outbox" ? "Sent" : "Received", arrival],
    ["Finished", story.finished_at && moment(story.finished_at)],
    ["Copies", (story.copies ?? 0) > 1 && story.copies],
    ["Attempts", story.history.length === 0 && story.attempts],
    ["Row", `${story.side}:${story.id}`],
  ];
  const rows = all
    .filter(([, value]) => value)
    .map(([name, value]) => h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", {}, rows);
}

/** @param {Story} story */
function history(story) {
  const error = (/** @type {Story["history"][number]} */ attempt) =>
    attempt.error === null ? "rolled back without a call to fail" : block(`Attempt ${attempt.attempt}`, attempt.error);
  return table("Failed attempts", story.history, (attempt) => attempt.at, [
    ["Attempt", "number", (attempt) => attempt.attempt],
    ["When", "short", (attempt) => moment(attempt.at)],
    ["Outcome", "short", (attempt) => attempt.outcome],
    ["Error", "error", error],
  ]);
}
