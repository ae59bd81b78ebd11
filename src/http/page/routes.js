// Where the page is, kept in the URL's fragment: #/VIEW?QUERY.

/** @import { Entry, Query } from "./shapes.js" */

/**
 * An empty string is kept: it is the group of errors whose first line is empty.
 * @param {Query} query
 */
export function queryString(query) {
  const given = Object.entries(query).flatMap(([name, value]) => (value == null ? [] : [[name, String(value)]]));
  return given.length > 0 ? `?${new URLSearchParams(given)}` : "";
}

/**
 * @param {string} view
 * @param {Query} query
 */
export function href(view, query = {}) {
  return `#/${view}${queryString(query)}`;
}

/**
 * A retry can give a message another row, so the link has its message id to fall back on.
 * @param {Pick<Entry, "side" | "id" | "message_id">} entry
 */
export function messageHref({ side, id, message_id }) {
  return href("message", { side, id, message_id });
}

export function currentRoute() {
  const [view, ...rest] = location.hash.replace(/^#\/?/, "").split("?");
  return { view, query: Object.fromEntries(new URLSearchParams(rest.join("?"))) };
}
