// Prompts for the token, then polls the agent and updates the page.

import { ApiError, fetchAgentStatus, tokenStore } from "./api.js";
import { buildNotices, Card, getSeverity } from "./card.js";
import { createElement, findElement, renderList, setText, updateClock } from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatRate, sumValues } from "./format.js";

/** @import { AgentStatus, Listener } from "./api.js" */
/** @typedef {{ severity: import("./card.js").Severity, headline: string, detail: string, cause?: string }} HealthSummary */

const REFRESH_INTERVAL_MS = 1000;
/** A background tab only needs to update its title, so it polls less often. */
const BACKGROUND_REFRESH_INTERVAL_MS = 15_000;
/** From this listener count, some cards are outside the viewport, so navigation links are shown. */
const MIN_LISTENERS_FOR_NAV = 3;

const main = findElement(document, "main");
const signInForm = findElement(document, "form.sign-in");
const tokenInput = /** @type {HTMLInputElement} */ (findElement(signInForm, "input"));
const signOutButton = findElement(document, ".sign-out");

/** @type {Map<string, Card>} */
let cards = new Map();
let refreshTimer = 0;
/** Responses to earlier requests are discarded. */
let latestRequestId = 0;

/**
 * @param {Listener[]} listeners
 * @returns {HealthSummary}
 */
function summarizeHealth(listeners) {
  const unhealthyListeners = listeners.filter((listener) => ["error", "warning"].includes(getSeverity(listener)));
  const pausedCount = listeners.filter(({ state }) => state === "paused").length;
  const standbyCount = listeners.filter(({ state }) => state === "standby").length;
  const deadLetterCount = sumValues(listeners.map(({ deadLetters }) => deadLetters));
  const rejectedFileCount = sumValues(listeners.map(({ filesRefused }) => filesRefused));
  const countLabels = [
    formatCount(listeners.length, "listener"),
    pausedCount && `${pausedCount} paused`,
    standbyCount && `${standbyCount} on standby`,
    deadLetterCount && formatCount(deadLetterCount, "dead letter"),
    rejectedFileCount && `${formatCount(rejectedFileCount, "file")} rejected`,
  ];
  const detail = countLabels.filter(Boolean).join(" · ");
  const [first, second] = unhealthyListeners;
  if (first) {
    const headline = second ? `${unhealthyListeners.length} listeners need attention` : `${first.name} needs attention`;
    // Repeats the error in the summary, because the listener's card may be outside the viewport.
    const message = buildNotices(first)[0]?.message.replaceAll("`", "") ?? "";
    const cause = second ? `${first.name}: ${message}` : message;
    return { severity: unhealthyListeners.some(({ stuck }) => stuck) ? "error" : "warning", headline, detail, cause };
  }
  const runningCount = listeners.filter((listener) => getSeverity(listener) === "success").length;
  if (standbyCount > 0 && standbyCount === listeners.length)
    return { severity: "neutral", headline: "On standby", detail };
  if (runningCount === 0) return { severity: "neutral", headline: "No listener is running", detail };
  if (runningCount < listeners.length)
    return { severity: "neutral", headline: `${runningCount} of ${listeners.length} running`, detail };
  return { severity: "success", headline: "Everything is running", detail };
}

/** @param {HealthSummary} summary */
function renderHealth({ severity, headline, detail, cause = "" }) {
  findElement(main, ".health").dataset.severity = severity;
  setText(main, ".health h1", headline);
  setText(main, ".health .cause", cause);
  setText(main, ".health .counts", detail);
  document.title = severity === "success" ? "rowcast" : `${headline} · rowcast`;
  signInForm.hidden = true;
  main.hidden = signOutButton.hidden = false;
}

/** @param {AgentStatus} agent */
function renderAgentStatus({ version, startedAt, now, listeners, agents }) {
  updateClock(now);
  const uptimeSeconds = Math.max(1, Math.floor((Date.parse(now) - Date.parse(startedAt)) / 1000));
  const clusterSuffix = agents.length > 1 ? ` · one of ${agents.length} agents` : "";
  setText(document, ".agent", `${version} · up ${formatDuration(uptimeSeconds)}${clusterSuffix}`);
  renderHealth(summarizeHealth(listeners));
  setText(main, ".totals .rate", formatRate(sumValues(listeners.map((listener) => listener.rate))));
  setText(main, ".totals .sent", formatNumber(sumValues(listeners.map(({ delivered }) => delivered))));
  setText(main, ".totals .dead-letter-count", formatNumber(sumValues(listeners.map(({ deadLetters }) => deadLetters))));

  const previousNames = JSON.stringify([...cards.keys()]);
  cards = new Map(listeners.map(({ name }) => [name, cards.get(name) ?? new Card(name, refreshPage)]));
  if (JSON.stringify([...cards.keys()]) !== previousNames) {
    findElement(main, ".cards").replaceChildren(...[...cards.values()].map(({ root }) => root));
  }
  for (const listener of listeners) cards.get(listener.name)?.renderStatus(listener);

  const navigation = findElement(main, ".listener-nav");
  navigation.hidden = listeners.length < MIN_LISTENERS_FOR_NAV;
  renderList(
    navigation,
    listeners.map((listener) => ({ name: listener.name, severity: getSeverity(listener) })),
    renderChip,
  );
}

/** @param {{ name: string, severity: string }} listener */
function renderChip({ name, severity }) {
  const chip = createElement("button", "chip", name);
  chip.dataset.severity = severity;
  chip.addEventListener("click", () => cards.get(name)?.root.scrollIntoView());
  return chip;
}

/** @param {string} errorMessage */
function showSignInForm(errorMessage) {
  tokenStore.remove();
  cards.clear();
  findElement(main, ".cards").replaceChildren();
  main.hidden = signOutButton.hidden = true;
  signInForm.hidden = false;
  document.title = "rowcast";
  setText(document, ".agent", "");
  setText(signInForm, ".auth-error", errorMessage);
  tokenInput.focus();
}

async function refreshPage() {
  clearTimeout(refreshTimer);
  const requestId = ++latestRequestId;
  if (tokenStore.get() === null) return showSignInForm("");
  const response = await fetchAgentStatus().catch((/** @type {Error} */ error) => error);
  if (requestId !== latestRequestId) return;
  if (response instanceof ApiError && response.status === 401) return showSignInForm("The token is invalid.");
  refreshTimer = setTimeout(refreshPage, document.hidden ? BACKGROUND_REFRESH_INTERVAL_MS : REFRESH_INTERVAL_MS);
  main.classList.toggle("stale", response instanceof Error);
  if (response instanceof Error) {
    const detail = "The displayed data is stale. Retrying automatically.";
    renderHealth({ severity: "error", headline: "The agent does not respond", detail });
  } else {
    renderAgentStatus(response);
  }
}

signInForm.addEventListener("submit", (event) => {
  event.preventDefault();
  tokenStore.set(tokenInput.value.trim());
  tokenInput.value = "";
  refreshPage();
});
signOutButton.addEventListener("click", () => {
  tokenStore.remove();
  refreshPage();
});
document.addEventListener("visibilitychange", () => {
  if (tokenStore.get() !== null) refreshPage();
});
refreshPage();
