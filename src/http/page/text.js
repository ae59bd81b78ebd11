// Values as words.

/** Runs of characters that would hide, or would reorder the text around them. A block keeps newlines and tabs. */
export const ACTING = {
  inLine: /([\p{Cc}\p{Bidi_Control}\u2028\u2029\u200b\ufeff]+)/gu,
  inBlock: /((?:(?![\n\t])[\p{Cc}\p{Bidi_Control}\u2028\u2029\u200b\ufeff])+)/gu,
};

/** @type {Record<string, string>} */
const SHORT_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** @param {string} text */
export function escaped(text) {
  const spell = (/** @type {string} */ c) => SHORT_ESCAPES[c] ?? `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(ACTING.inLine, (run) => [...run].map(spell).join(""));
}

/**
 * @param {string} text
 * @param {number} limit in characters
 */
export function shortened(text, limit) {
  const characters = [...text];
  return characters.length > limit ? `${characters.slice(0, limit).join("")}…` : text;
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days > 0) return `${days}d ${hours}h`;
  if (hours > 0) return `${hours}h ${minutes}m`;
  return minutes > 0 ? `${minutes}m ${whole % 60}s` : `${whole}s`;
}

/**
 * In UTC, like the logs that it will be compared with.
 * @param {string} timestamp
 */
export function time(timestamp) {
  const date = new Date(timestamp);
  return Number.isNaN(date.getTime()) ? timestamp : date.toISOString().replace(/T(.{8}).*/, " $1 UTC");
}
