// Each inbox and outbox, and why it is behind if it is.

import * as api from "./api.js";
import { pauseButton } from "./changes.js";
import { chart, samplesOf } from "./charts.js";
import { h } from "./dom.js";
import { groupTable } from "./groups.js";
import { badge, empty, heading, place } from "./parts.js";
import { href } from "./routes.js";
import { counted, duration, number } from "./text.js";

/** @import { Status, View } from "./shapes.js" */

const LATE_SECONDS = 30;
const TREND_SAMPLES = 15;
const SHOWN_GROUPS = 5;

/** @type {View} */
export async function overview(_query, boxes, signal) {
  if (boxes.length === 0) {
    return [heading("Overview"), empty("No inbox or outbox is registered yet", "A sidecar does that at start.")];
  }
  const groups = boxes.some((box) => box.dead + box.quarantined > 0) ? await api.groups(signal) : [];
  const all = groups.length > SHOWN_GROUPS && h("a", { href: href("problems") }, "See all");
  const problems = h(
    "section.problems",
    {},
    h("header.heading", {}, h("h2", {}, "Waiting for an operator"), all),
    groupTable(groups.slice(0, SHOWN_GROUPS)),
  );
  return [heading("Overview"), h("div.boxes", {}, boxes.map(card)), problems];
}

/**
 * What is wrong, worst first.
 * @param {Status} box
 */
function findings(box) {
  const isInbox = box.side === "inbox";
  const isLate = !box.paused && (box.oldest_due_seconds ?? 0) > LATE_SECONDS;
  const stopped = isInbox ? "nothing is taken from the broker, and workers can claim nothing," : "nothing is published";
  const work = isInbox ? "consuming" : "relaying";
  const isIdle = box.served && !box.active && !box.paused && !box.full;
  const keys = `${counted(box.held_keys, "key")} held: later messages wait behind a dead or failing one.`;
  /** @type {[applies: boolean, word: string, tone: string, sentence: string][]} */
  const possible = [
    [box.paused, "paused", "warn", `Paused: ${stopped} until it is resumed.`],
    [!box.served, "not served", "bad", "No sidecar serves it."],
    [isIdle, `not ${work}`, "bad", `Not ${work}: the sidecar's /healthz says why.`],
    [box.full, "full", "bad", "At max_pending, so the backlog stays in the broker."],
    [isLate, "behind", "warn", lateness(box)],
    [box.held_keys > 0, "keys held", "warn", keys],
    [box.waiting > 0, "", "", `${number(box.waiting)} waiting for a retry or a set time.`],
  ];
  return possible.filter(([applies]) => applies).map(([, word, tone, sentence]) => ({ word, tone, sentence }));
}

/**
 * Where an overdue backlog is heading.
 * @param {Status} box
 */
function lateness(box) {
  const recent = samplesOf(box).slice(-TREND_SAMPLES);
  const [first, last] = [recent[0], recent[recent.length - 1]];
  if (last.at - first.at < 1) return "Messages are overdue.";
  if (last.handled === first.handled) {
    const advice = box.side === "inbox" ? "completed: check the workers" : "published: check the broker";
    return `Messages are due, but none is being ${advice}.`;
  }
  const fall = (first.backlog - last.backlog) / (last.at - first.at);
  if (fall <= 0) return "Messages arrive at least as fast as they leave, so it is not catching up.";
  return `Catching up: about ${duration(box.pending / fall)} to go.`;
}

/** @param {Status} box */
function card(box) {
  const [{ side, name }, found] = [box, findings(box)];
  const state = found.find((finding) => finding.word) ?? { word: "running", tone: "good" };
  /** @type {(state: string, count: number, word: string, tone: string) => HTMLElement} */
  const shelf = (state, count, word, tone) => {
    const target = href("list", { state, side, name });
    return h(`a.count.${count > 0 ? tone : "muted"}`, { href: target }, `${number(count)} ${word}`);
  };
  return h(
    "section.box",
    { "data-key": place(box), "aria-label": place(box) },
    h(
      "div.about",
      {},
      h("div.title", {}, h("span.label", {}, side), h("h2", {}, name), badge(state.word, state.tone)),
      h(
        "div.counts",
        {},
        shelf("pending", box.pending, "pending", "plain"),
        shelf("dead", box.dead, "dead", "bad"),
        side === "inbox" && shelf("quarantine", box.quarantined, "quarantined", "warn"),
        box.active && h("span.muted", {}, `active on ${box.active}`),
      ),
      found.length > 0 && h("ul.findings", {}, found.map(({ sentence }) => h("li", {}, sentence))),
    ),
    h(
      "div.charts",
      {},
      chart(box, "rate", side === "inbox" ? "Handled" : "Published", (rate) => `${number(rate)}/s`),
      chart(box, "backlog", "Backlog", number),
      chart(box, "age", "Oldest due", duration),
    ),
    pauseButton(box),
  );
}
