// Reads JSON as tokens. No number is ever converted, so none is rounded.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const MAX_DEPTH = 40;

/** @typedef {{text: string, path?: string, value?: string}} Line A line with a value also has its JSON pointer. */

/**
 * One line for each value, or null if the text is not JSON or is too deep to indent.
 * @param {string} text
 * @returns {Line[]?}
 */
export function lines(text) {
  try {
    JSON.parse(text);
  } catch {
    return null;
  }
  const tokens = text.match(TOKEN) ?? [];
  /** @type {Line[]} */
  const found = [];
  /** @type {(string | number)[]} */
  const steps = [];
  let label = "";
  for (let at = 0; at < tokens.length; at++) {
    const [token, last, indent] = [tokens[at], steps.length - 1, "  ".repeat(steps.length)];
    if (steps.length > MAX_DEPTH) return null;
    if (token === ",") {
      found[found.length - 1].text += ",";
      if (typeof steps[last] === "number") steps[last]++;
    } else if (closes(token)) {
      steps.pop();
      found.push({ text: indent.slice(2) + token });
    } else if (tokens[at + 1] === ":") {
      steps[last] = JSON.parse(token).replaceAll("~", "~0").replaceAll("/", "~1");
      label = `${token}: `;
      at++;
    } else if (opens(token) && !closes(tokens[at + 1])) {
      found.push({ text: indent + label + token });
      steps.push(token === "[" ? 0 : "");
      label = "";
    } else {
      const value = opens(token) ? token + tokens[++at] : token;
      found.push({ text: indent + label + value, path: ["", ...steps].join("/"), value });
      label = "";
    }
  }
  return found;
}

/** @param {string} text */
export function indented(text) {
  return lines(text)?.map((line) => line.text).join("\n") ?? text;
}

/**
 * Like JSON.parse, but an object under one of the names stays JSON text.
 * @param {string} text
 * @param {string[]} names
 * @returns {any}
 */
export function parseExcept(text, names) {
  const [tokens, keys] = [text.match(TOKEN) ?? [], names.map((name) => JSON.stringify(name))];
  const kept = [];
  for (let at = 0; at < tokens.length; at++) {
    if (tokens[at] !== "{" || !keys.includes(tokens[at - 2]) || tokens[at - 1] !== ":") {
      kept.push(tokens[at]);
      continue;
    }
    const start = at;
    for (let depth = 1; depth > 0 && ++at < tokens.length; ) {
      depth += Number(opens(tokens[at])) - Number(closes(tokens[at]));
    }
    kept.push(JSON.stringify(tokens.slice(start, at + 1).join("")));
  }
  return JSON.parse(kept.join(""));
}

/** @param {string} token */
function opens(token) {
  return token === "{" || token === "[";
}

/** @param {string} token */
function closes(token) {
  return token === "}" || token === "]";
}
