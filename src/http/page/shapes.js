// The JSON of ../admin.rs, for the type checker. A browser never loads this file.

/** @typedef {"inbox" | "outbox" | "quarantine"} Side */

/**
 * @typedef {object} Status
 * @property {Side} side
 * @property {string} name
 * @property {number} pending
 * @property {number} waiting
 * @property {number} dead
 * @property {number} quarantined
 * @property {number} held_keys
 * @property {number?} oldest_due_seconds
 * @property {number} handled
 * @property {boolean} paused
 * @property {boolean} full
 * @property {boolean} served
 * @property {string?} active
 */

/**
 * @typedef {object} Entry
 * @property {Side} side
 * @property {string} name
 * @property {number} id
 * @property {string} state
 * @property {string?} message_id
 * @property {string?} tenant
 * @property {string?} source
 * @property {string?} revision
 * @property {string?} ordering_key
 * @property {string?} message_type
 * @property {number?} attempts
 * @property {string?} reason
 * @property {string?} detail
 * @property {number?} copies
 * @property {string} created_at
 * @property {number} age_seconds
 * @property {string?} due_at
 */

/**
 * @typedef {object} Details
 * @property {string?} routing_key
 * @property {string?} headers JSON text, as api.js leaves it
 * @property {string?} properties likewise
 * @property {number?} payload_bytes
 * @property {string?} finished_at
 * @property {{id: number, message_id: string, state: string}?} behind
 * @property {{attempt: number, at: string, outcome: string, error: string?}[]} history
 * @property {Payload?} payload
 * @property {Story?} original
 */

/** @typedef {Entry & Details} Story */
/** @typedef {{encoding: "text" | "base64", content: string, truncated: boolean}} Payload */
/** @typedef {{stories: Story[], more: boolean, actions: Audit[]}} Trace */
/** @typedef {{side: Side, name: string, reason: string, count: number, last_at: string}} Group */
/** @typedef {{matched: number, changed: number, duplicates: number, left: Record<string, number>}} Tally */
/** @typedef {{state: string, side?: string, name?: string, id?: number, group?: string}} Wanted */

/**
 * @typedef {object} Audit
 * @property {string} at
 * @property {string} actor
 * @property {string} role
 * @property {string} action
 * @property {Side} side
 * @property {string} name
 * @property {string?} message_id
 * @property {string?} tenant
 */

/** @typedef {Record<string, string | number | null | undefined>} Query */

/**
 * Reads what a route shows, and draws it.
 * @typedef {(query: Record<string, string>, boxes: Status[], signal: AbortSignal) => Promise<Node[]>} View
 */

export {};
