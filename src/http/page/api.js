// Calls to the sidecar. Each resolves to the answer, or throws an Error that can be shown as it is.

import { parseExcept } from "./json.js";
import { queryString } from "./routes.js";
import { askForToken, token } from "./token.js";

/** @import { Audit, Entry, Group, Query, Side, Status, Tally, Trace, Wanted } from "./shapes.js" */

/** As in ../admin.rs. */
export const PAGE_SIZE = 50;
/** The sidecar gives up on the database sooner, so this is for a tunnel that has gone silent. */
const READ_LIMIT_MS = 60_000;

/**
 * @param {string} path
 * @param {{signal?: AbortSignal, body?: object}} options with a body, it is a change, which may take any time
 * @returns {Promise<any>}
 */
async function call(path, { signal, body }) {
  const headers = new Headers(body && { "content-type": "application/json" });
  if (token() !== null) headers.set("authorization", `Bearer ${token()}`);
  const request = body
    ? { headers, method: "POST", body: JSON.stringify(body) }
    : { headers, signal: signal && AbortSignal.any([signal, AbortSignal.timeout(READ_LIMIT_MS)]) };
  let response, text;
  try {
    response = await fetch(`api/${path}`, request);
    text = await response.text();
  } catch (cause) {
    const doubt = body ? " If the change reached it, it is carried out: see Actions." : "";
    throw new Error(`The sidecar does not answer.${doubt}`, { cause });
  }
  if (response.status === 401) return askForToken().then(() => call(path, { signal, body }));
  // Headers can hold integers that a JavaScript number would round.
  if (response.ok) return parseExcept(text, ["headers", "properties"]);
  const fromSidecar = response.headers.get("content-type") === "application/json";
  const why = (fromSidecar && JSON.parse(text).error) || `${response.status} ${text.slice(0, 300)}`;
  throw new Error(`${fromSidecar && response.status === 503 ? "The database is unavailable" : "Refused"}: ${why}`);
}

/** @type {(signal: AbortSignal) => Promise<Status[]>} */
export const status = (signal) => call("status", { signal });

/** @type {(signal: AbortSignal) => Promise<Group[]>} */
export const groups = (signal) => call("groups", { signal });

/** @type {(signal: AbortSignal) => Promise<Audit[]>} */
export const actions = (signal) => call("actions", { signal });

/** @type {(query: Query, signal: AbortSignal) => Promise<Entry[]>} */
export const entries = (query, signal) => call(`entries${queryString(query)}`, { signal });

/** @type {(query: Query, signal: AbortSignal) => Promise<Trace>} */
export const stories = (query, signal) => call(`stories${queryString(query)}`, { signal });

/**
 * @param {{action: string, wanted: Wanted, dry_run?: boolean, as_new?: boolean, at_most?: number, actor?: string}} body
 * @returns {Promise<Tally>}
 */
export const change = (body) => call("change", { body });

/** @type {(body: {side: Side, name: string, paused: boolean, actor: string}) => Promise<null>} */
export const pause = (body) => call("pause", { body });
