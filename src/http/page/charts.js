// The last minutes of each inbox and outbox, as this tab has seen them, and their small charts.

import { h, svg } from "./dom.js";
import { duration } from "./text.js";

/** @import { Status } from "./shapes.js" */
/** @typedef {{at: number, handled: number, rate: number?, backlog: number, age: number}} Sample */

const KEPT_SECONDS = 300;
const MIN_SHOWN_SECONDS = 20;
/** Totals move in steps, so a rate is taken over at least this long, once there is that much to go by. */
const RATE_SECONDS = 3.5;
/** A chart is at least this tall, so that the ripple of a healthy queue looks flat. */
const MIN_SCALE = { rate: 1, backlog: 50, age: 10 };
const [WIDTH, HEIGHT] = [120, 32];

/** @type {Map<string, Sample[]>} */
const kept = new Map();

/** @param {Status} box */
export function samplesOf(box) {
  return kept.get(`${box.side} ${box.name}`) ?? [];
}

/** @param {Status[]} boxes */
export function remember(boxes) {
  const at = Date.now() / 1000;
  for (const box of boxes) {
    const samples = samplesOf(box).filter((sample) => at - sample.at < KEPT_SECONDS);
    const base = samples.findLast((sample) => at - sample.at >= RATE_SECONDS) ?? samples.at(0);
    const rate = base && at - base.at >= 1 ? Math.max(0, box.handled - base.handled) / (at - base.at) : null;
    samples.push({ at, handled: box.handled, rate, backlog: box.pending, age: box.oldest_due_seconds ?? 0 });
    kept.set(`${box.side} ${box.name}`, samples);
  }
}

/**
 * The latest value, over a chart that starts at zero.
 * @param {Status} box
 * @param {"rate" | "backlog" | "age"} measure
 * @param {string} label
 * @param {(value: number) => string} format
 */
export function chart(box, measure, label, format) {
  const points = samplesOf(box).flatMap(({ at, [measure]: value }) => (value === null ? [] : [{ at, value }]));
  const [first, last] = [points.at(0), points.at(-1)];
  const [end, peak] = [last?.at ?? 0, Math.max(0, ...points.map((point) => point.value))];
  const seconds = end - (first?.at ?? 0);
  const x = (/** @type {number} */ at) => (WIDTH * (1 - (end - at) / Math.max(seconds, MIN_SHOWN_SECONDS))).toFixed(1);
  const scale = Math.max(peak, MIN_SCALE[measure]);
  const y = (/** @type {number} */ value) => (HEIGHT - 1 - (value / scale) * (HEIGHT - 4)).toFixed(1);
  const line = points.map(({ at, value }) => `${x(at)},${y(value)}`).join(" ");
  const summary = `${label}: at most ${format(peak)} in the last ${duration(seconds)}`;
  return h(
    "div.chart",
    { title: summary },
    h("span.label", {}, label),
    h("span.value", {}, last ? format(last.value) : "–"),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": summary },
      svg("polygon", { points: first ? `${x(first.at)},${HEIGHT} ${line} ${WIDTH},${HEIGHT}` : "" }),
      svg("polyline", { points: line }),
    ),
  );
}
