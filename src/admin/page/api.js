// The client for /api, and the types of its responses.

/** @typedef {{ what: string, fix: string }} ErrorDetails */
/** @typedef {ErrorDetails & { part: string, since: string, passing: boolean }} ActiveError */
/** @typedef {{ delivered: number, parked: number, filtered: number }} RowCounts */
/** @typedef {RowCounts & { superseded: number, remaining: number }} ReplaySummary */
/** @typedef {RowCounts & { name: string, at: string, refused: ErrorDetails | null }} FileOutcome */

/**
 * @typedef {object} ListenerFields
 * @property {string} name
 * @property {string} state
 * @property {string | null} agent
 * @property {string} source
 * @property {string[]} steps
 * @property {string} target
 * @property {string} schedule
 * @property {string | null} position
 * @property {number} backlog
 * @property {number} filesWaiting
 * @property {number} rowsWaiting
 * @property {{ label: string, fraction: number | null } | null} progress
 * @property {number} rate
 * @property {number} retries
 * @property {number} filesRefused
 * @property {number} deadLetters
 * @property {number[]} latencyBuckets
 * @property {number} latencySeconds
 * @property {string | null} lastRow
 * @property {string | null} lastSuccess
 * @property {boolean} overdue
 * @property {boolean} stuck
 * @property {ActiveError[]} problems
 * @property {ActiveError | null} lastError
 * @property {Record<string, string>} notes
 * @property {FileOutcome[]} recentFiles
 * @property {number[]} history
 */
/** @typedef {ListenerFields & RowCounts} Listener */
/** @typedef {{ version: string, startedAt: string, now: string, listeners: Listener[], agents: object[] }} AgentStatus */

/**
 * @typedef {object} DeadLetter
 * @property {number} id
 * @property {string} place
 * @property {string} parkedAt
 * @property {string} reason
 * @property {string | null} answer
 * @property {Record<string, string | null>} row
 * @property {string | null} raw
 */
/** @typedef {{ total: number, next: number | null, letters: DeadLetter[] }} DeadLetterPage */

const TOKEN_KEY = "rowcast-token";
const READ_TIMEOUT_MS = 10_000;

/** An error response from the agent, as opposed to a network failure. */
export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {ErrorDetails} details
   */
  constructor(status, { what, fix }) {
    super(fix ? `${what}. Fix: ${fix}` : what);
    this.status = status;
  }
}

// Uses sessionStorage, because a cookie would be attached to cross-site requests and sent to every port of this host.
export const tokenStore = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN_KEY, value),
  remove: () => sessionStorage.removeItem(TOKEN_KEY),
};

/**
 * @template T
 * @param {"GET" | "POST" | "DELETE"} method
 * @param {string} path
 * @returns {Promise<T>}
 */
async function sendRequest(method, path) {
  // `fetch` throws on invalid header characters. No valid token contains one, so replacing them yields a 401.
  const bearer = (tokenStore.get() ?? "").replace(/[^!-~]/g, "?");
  const response = await fetch(`api/${path}`, {
    method,
    headers: { Authorization: `Bearer ${bearer}` },
    signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null,
  });
  const body = await response.json();
  if (!response.ok) throw new ApiError(response.status, body);
  return body;
}

/** @returns {Promise<AgentStatus>} */
export const fetchAgentStatus = () => sendRequest("GET", "listeners");

/** @param {string} name */
export function createListenerClient(name) {
  const path = `listeners/${encodeURIComponent(name)}`;
  return {
    /** @type {(action: "pause" | "resume" | "poll") => Promise<unknown>} */
    sendAction: (action) => sendRequest("POST", `${path}/${action}`),
    /** @type {(from: number, limit: number) => Promise<DeadLetterPage>} */
    listDeadLetters: (from, limit) => sendRequest("GET", `${path}/dead-letters?from=${from}&limit=${limit}`),
    /** @type {() => Promise<ReplaySummary>} */
    replayDeadLetters: () => sendRequest("POST", `${path}/dead-letters/replay`),
    /** @type {() => Promise<{ dropped: number }>} */
    dropDeadLetters: () => sendRequest("DELETE", `${path}/dead-letters`),
  };
}
