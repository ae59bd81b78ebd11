// Builds elements. Every string becomes text with its control characters spelt out: nothing here parses HTML.

import { ACTING, escaped } from "./text.js";

/** @typedef {Node | string | number | null | undefined | false | Children} Child */
/** @typedef {Array<Child>} Children */
/** @typedef {Record<string, string | number | null | undefined | false | (() => unknown)>} Attributes */

/** Past this, escapes are plain text: an element for each would freeze the page. */
const MAX_STYLED_PARTS = 2000;

/**
 * @param {string} tag with its classes, as in "p.note.bad"
 * @param {Attributes} attributes `onclick` takes a function; `data-key` identifies a row across refreshes
 * @param {Children} children
 */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length > 0) element.className = classes.join(" ");
  for (const [attribute, value] of Object.entries(attributes)) {
    // The second half of a double click would land on what the first has made of the button: Resume, after Pause.
    if (typeof value === "function") element.onclick = (event) => void (event.detail > 1 || value());
    else if (value !== false && value != null) element.setAttribute(attribute, escaped(String(value)));
  }
  append(element, children, name === "pre" || name === "mark");
  return element;
}

/**
 * @param {Element} parent
 * @param {Child} child
 * @param {boolean} keepsLines
 */
function append(parent, child, keepsLines) {
  if (Array.isArray(child)) {
    for (const each of child) append(parent, each, keepsLines);
  } else if (child instanceof Node) {
    parent.append(child);
  } else if (child !== false && child != null) {
    const acting = keepsLines ? ACTING.inBlock : ACTING.inLine;
    const parts = String(child).split(acting);
    if (parts.length > MAX_STYLED_PARTS) return parent.append(String(child).replace(acting, escaped));
    parts.forEach((part, index) => {
      if (index % 2 === 1) parent.append(h("span.escape", {}, escaped(part)));
      else if (part) parent.append(part);
    });
  }
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {Node[]} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/**
 * An element of index.html.
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
export function byId(id, kind) {
  const element = document.getElementById(id);
  if (element instanceof kind) return element;
  throw new Error(`index.html has no ${kind.name} #${id}`);
}
