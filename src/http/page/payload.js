// A message's payload, alone or beside the original that it conflicts with.

import { h } from "./dom.js";
import { indented, lines } from "./json.js";
import { block, moment, table } from "./parts.js";
import { messageHref } from "./routes.js";
import { counted, shortened } from "./text.js";

/** @import { Child } from "./dom.js" */
/** @import { Line } from "./json.js" */
/** @import { Story } from "./shapes.js" */

const MAX_DIFFERENCES = 50;

/**
 * @param {string} label
 * @param {Story} story
 * @param {Child} [marked] what to show in place of the plain content
 * @returns {Child}
 */
export function payload(label, story, marked) {
  if (!story.payload) return h("p.muted", {}, "Pruned: it has passed keep_payloads.");
  const { content, encoding, truncated } = story.payload;
  if (content === "") return h("p.muted", {}, "Empty.");
  const shown = encoding === "text" ? indented(content) : content;
  const notes = [
    counted(story.payload_bytes ?? 0, "byte"),
    encoding === "base64" && "not text, so shown as base64",
    truncated && "only the start is shown",
  ];
  return [
    block(label, marked ?? shown),
    h("p.muted", {}, notes.filter(Boolean).join(", ")),
    shown !== content && h("details", {}, h("summary", {}, "Without indenting"), block(`${label}, as it is`, content)),
  ];
}

/**
 * The differences are found here, because marking them needs their places in the text.
 * @param {Story} original
 * @param {Story} conflict
 */
export function comparison(original, conflict) {
  const [first, second] = [original.payload?.content, conflict.payload?.content];
  const { marked, differences } = first === undefined || second === undefined ? {} : compare(first, second);
  const count = differences?.length ?? 0;
  const value = (/** @type {string | undefined} */ text) => (text ? shortened(text, 200) : h("i.muted", {}, "absent"));
  const link = h("a", { href: messageHref(original) }, "Original");
  const note = (/** @type {Story} */ story) =>
    h("span.muted", {}, ` ${story.state}, received `, moment(story.created_at));
  return [
    h(
      "div.pair",
      { "data-key": "comparison" },
      h("div", {}, h("h3", {}, link, note(original)), payload("Original payload", original, marked?.[0])),
      h("div", {}, h("h3", {}, "Conflict", note(conflict)), payload("Conflicting payload", conflict, marked?.[1])),
    ),
    differences?.length === 0 && h("p.muted", {}, "The values shown are equal: only their order or spacing differs."),
    count > MAX_DIFFERENCES && h("p.muted", {}, `Of ${counted(count, "difference")}, ${MAX_DIFFERENCES} are marked.`),
    !!differences?.length &&
      table("Differences", differences.slice(0, MAX_DIFFERENCES), (difference) => difference.path, [
        ["Differs at", "id", (difference) => shortened(difference.path, 200) || "(the whole body)"],
        ["Original", "id", (difference) => value(difference.was)],
        ["Conflict", "id", (difference) => value(difference.is)],
      ]),
  ];
}

/**
 * @param {string} first
 * @param {string} second
 * @returns {{marked?: Child[], differences?: {path: string, was?: string, is?: string}[]}}
 */
function compare(first, second) {
  const [before, after] = [lines(first), lines(second)];
  if (!before || !after) return { marked: markMiddles([...first], [...second]) };
  const [was, is] = [values(before), values(after)];
  const paths = [...new Set([...was.keys(), ...is.keys()])].filter((path) => was.get(path) !== is.get(path));
  const shown = new Set(paths.slice(0, MAX_DIFFERENCES));
  return {
    marked: [markLines(before, shown), markLines(after, shown)],
    differences: paths.map((path) => ({ path, was: was.get(path), is: is.get(path) })),
  };
}

/**
 * @param {Line[]} found
 * @param {Set<string>} paths
 */
function markLines(found, paths) {
  /** @type {Child[]} */
  const parts = [];
  let plain = "";
  for (const { text, path } of found) {
    if (path !== undefined && paths.has(path)) {
      parts.push(plain, h("mark", {}, text));
      plain = "\n";
    } else {
      plain += `${text}\n`;
    }
  }
  return [parts, plain];
}

/** @param {Line[]} found */
function values(found) {
  return new Map(found.flatMap(({ path, value }) => (path === undefined ? [] : [[path, value]])));
}

/**
 * For what is not JSON: marks all between the common start and the common end.
 * @param {string[]} first characters
 * @param {string[]} second
 */
function markMiddles(first, second) {
  const most = Math.min(first.length, second.length);
  let [start, end] = [0, 0];
  while (start < most && first[start] === second[start]) start++;
  while (start + end < most && first.at(-1 - end) === second.at(-1 - end)) end++;
  return [first, second].map((all) => {
    const [head, middle, tail] = [all.slice(0, start), all.slice(start, all.length - end), all.slice(all.length - end)];
    return [head.join(""), middle.length > 0 && h("mark", {}, middle.join("")), tail.join("")];
  });
}
