// A listener's card: its pipeline, errors, statistics and recent files.

import { ApiError, createListenerClient } from "./api.js";
import { DeadLetterList } from "./dead-letters.js";
import { cloneTemplate, createElement, createTimeElement, findElement, renderList, setText } from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatRowCounts, sumValues } from "./format.js";
import { Plot } from "./plot.js";

/** @import { FileOutcome, Listener } from "./api.js" */
/** @typedef {"success" | "warning" | "error" | "neutral"} Severity */
/** @typedef {{ severity: Severity, title: string, time: string | null, message: string, fix: string }} Notice */

const MAX_COLLAPSED_FILES = 5;
const OUTCOME_TIMEOUT_MS = 8000;

/** @type {Record<string, string>} */
const PART_TITLES = {
  store: "The state cannot be committed",
  source: "The source is failing",
  archive: "Files cannot be archived",
  steps: "A step is failing",
  mapping: "The mapping does not match the rows",
  target: "The target is failing",
  output: "The file cannot be written",
  deadLetters: "The dead letter limit is reached",
};

/** @type {Record<string, string>} */
const PART_STAGES = { archive: "source", steps: "step", output: "target" };

/**
 * @param {Listener} listener
 * @returns {Severity}
 */
export function getSeverity({ state, stuck, overdue }) {
  if (stuck) return "error";
  if (overdue || state === "retrying") return "warning";
  return state === "idle" || state === "sending" ? "success" : "neutral";
}

/**
 * Returns "sending" for an idle listener with `rate` >= 1, so that the label does not flicker between short polls.
 * @param {Listener} listener
 */
function getDisplayState({ state, overdue, rate }) {
  if (state !== "idle") return state;
  if (overdue) return "overdue";
  return rate >= 1 ? "sending" : state;
}

/**
 * @param {Listener} listener
 * @returns {Notice[]}
 */
export function buildNotices({ problems, lastError, overdue, stuck, lastRow, notes }) {
  /** @type {Notice[]} */
  const notices = problems.map(({ part, passing, since, what, fix }) => {
    const title = `${PART_TITLES[part] ?? "The listener is failing"} · began`;
    return { severity: passing && !stuck ? "warning" : "error", title, time: since, message: what, fix };
  });
  if (stuck && problems.length === 0) {
    const [message, fix] = ["no pending row was acknowledged within `stuckAfter`", "check that the target responds"];
    notices.push({ severity: "error", title: "Stuck", time: null, message, fix });
  }
  if (overdue) {
    const title = lastRow ? "Overdue: the last row arrived" : "Overdue";
    const [message, fix] = ["no row within `expectEvery`", "check the process that writes to the source"];
    notices.push({ severity: "warning", title, time: lastRow, message, fix });
  }
  if (lastError && problems.length === 0) {
    const { since, what, fix } = lastError;
    notices.push({ severity: "neutral", title: "Last error,", time: since, message: what, fix });
  }
  for (const message of Object.values(notes))
    notices.push({ severity: "neutral", title: "Note", time: null, message, fix: "" });
  return notices;
}

/**
 * Converts the backtick spans in `text`, which mark settings and commands, to <code> elements.
 * @param {string} text
 */
const renderCodeSpans = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createElement("code", "", part) : part));

/** @param {Notice} notice */
function renderNotice({ severity, title, time, message, fix }) {
  const heading = createElement("h3", "", title, " ", time ? createTimeElement(time) : "");
  const notice = createElement("div", "notice", heading, createElement("p", "", ...renderCodeSpans(message)));
  if (fix) notice.append(createElement("p", "fix", createElement("b", "", "Fix"), " ", ...renderCodeSpans(fix)));
  notice.dataset.severity = severity;
  return notice;
}

/** @param {{ role: string, icon: string, description: string }} stage */
function renderStage({ role, icon, description }) {
  const stage = cloneTemplate("stage");
  stage.dataset.role = role;
  findElement(stage, "use").setAttribute("href", `#${icon}`);
  setText(stage, ".role", role);
  setText(stage, ".description", description);
  return stage;
}

/** @param {FileOutcome} file */
function renderFile(file) {
  const entry = createElement(
    "li",
    "entry",
    createElement("span", "entry-title", file.name),
    createTimeElement(file.at),
  );
  const detail = createElement(
    "span",
    "entry-detail",
    file.refused ? `rejected: ${file.refused.what}` : formatRowCounts(file),
  );
  entry.dataset.severity = file.refused ? "error" : file.parked ? "warning" : "success";
  entry.append(detail);
  return entry;
}

export class Card {
  root = cloneTemplate("card");
  #isPaused = false;
  /** @type {FileOutcome[]} */
  #files = [];
  #isFileListExpanded = false;
  #outcomeTimer = 0;

  /**
   * @param {string} name
   * @param {() => Promise<void>} refreshPage
   */
  constructor(name, refreshPage) {
    this.name = name;
    this.refreshPage = refreshPage;
    this.client = createListenerClient(name);
    this.plot = new Plot(findElement(this.root, ".plot"));
    this.deadLetterList = new DeadLetterList(findElement(this.root, ".dead-letters"), this);
    setText(this.root, ".name", name);
    this.bindButton(".poll", "", () => this.client.sendAction("poll").then(() => "Poll requested."));
    this.bindButton(".pause", "", () => this.client.sendAction(this.#isPaused ? "resume" : "pause").then(() => ""));
    findElement(this.root, ".toggle-all").addEventListener("click", () => {
      this.#isFileListExpanded = !this.#isFileListExpanded;
      this.#showFiles();
    });
  }

  /**
   * Runs `action` when the button is clicked, and displays its result or its error message.
   * @param {string} selector
   * @param {string} pendingText
   * @param {() => Promise<string>} action
   */
  bindButton(selector, pendingText, action) {
    const button = findElement(this.root, selector);
    button.addEventListener("click", async () => {
      // Uses `ariaBusy`, because `disabled` would remove the keyboard focus.
      if (button.ariaBusy) return;
      button.ariaBusy = "true";
      this.#showOutcome(pendingText, "neutral");
      try {
        this.#showOutcome(await action(), "success");
      } catch (error) {
        this.#showOutcome(error instanceof ApiError ? error.message : "The agent did not respond.", "error");
      }
      await this.refreshPage();
      button.ariaBusy = null;
    });
  }

  /**
   * @param {string} text
   * @param {Severity} severity
   */
  #showOutcome(text, severity) {
    clearTimeout(this.#outcomeTimer);
    setText(this.root, ".outcome", text).dataset.severity = severity;
    if (text && severity === "success")
      this.#outcomeTimer = setTimeout(() => this.#showOutcome("", "neutral"), OUTCOME_TIMEOUT_MS);
  }

  /** @param {Listener} listener */
  renderStatus(listener) {
    this.#isPaused = listener.state === "paused";
    this.#files = listener.recentFiles;
    this.root.dataset.severity = getSeverity(listener);
    this.root.classList.toggle("active", listener.rate > 0);
    setText(this.root, ".state", getDisplayState(listener));
    setText(this.root, ".schedule", listener.agent ? `${listener.schedule} · on ${listener.agent}` : listener.schedule);
    setText(this.root, ".pause", this.#isPaused ? "Resume" : "Pause");
    findElement(this.root, ".poll").toggleAttribute("disabled", this.#isPaused || listener.state === "standby");
    renderList(findElement(this.root, ".notices"), buildNotices(listener), renderNotice);
    this.#showPipeline(listener);
    this.#showProgress(listener);
    this.#showStatistics(listener);
    this.#showFiles();
    this.plot.renderStatus(listener);
    this.deadLetterList.renderStatus(listener);
  }

  /** @param {Listener} listener */
  #showPipeline({ source, steps, target, position, filesWaiting, problems }) {
    const pipeline = findElement(this.root, ".pipeline");
    const stages = [
      { role: "source", icon: source.startsWith("files in") ? "directory" : "database", description: source },
      ...steps.map((description) => ({ role: "step", icon: "step", description })),
      { role: "target", icon: "target", description: target },
    ];
    renderList(pipeline, stages, renderStage);
    const details = [position, filesWaiting && `${formatCount(filesWaiting, "file")} pending`];
    setText(pipeline, ".detail", details.filter(Boolean).join(" · "));
    for (const stage of pipeline.querySelectorAll("li")) {
      const isFailing = problems.some(({ part }) => (PART_STAGES[part] ?? part) === stage.dataset.role);
      stage.classList.toggle("failing", isFailing);
    }
  }

  /** @param {Listener} listener */
  #showProgress({ progress }) {
    const container = findElement(this.root, ".progress");
    container.hidden = progress === null;
    if (progress === null) return;
    const { label, fraction } = progress;
    setText(container, "span", fraction === null ? label : `${label}: ${Math.floor(fraction * 100)}% read`);
    if (fraction === null) findElement(container, "progress").removeAttribute("value");
    else findElement(container, "progress").setAttribute("value", String(fraction));
  }

  /** @param {Listener} listener */
  #showStatistics(listener) {
    const requestCount = sumValues(listener.latencyBuckets);
    setText(this.root, ".sent", formatNumber(listener.delivered));
    const backlog = formatCount(listener.backlog + listener.rowsWaiting, "row");
    setText(this.root, ".backlog", listener.rowsWaiting ? `~${backlog}` : backlog);
    setText(this.root, ".latency", requestCount ? formatDuration(listener.latencySeconds / requestCount) : "–");
    setText(this.root, ".retries", formatNumber(listener.retries));
    setText(this.root, ".filtered", formatNumber(listener.filtered));
    renderList(findElement(this.root, ".last-success"), [listener.lastSuccess], (time) =>
      time ? createTimeElement(time) : new Text("never"),
    );
  }

  #showFiles() {
    const section = findElement(this.root, ".files");
    section.hidden = this.#files.length === 0;
    renderList(
      findElement(section, "ul"),
      this.#isFileListExpanded ? this.#files : this.#files.slice(0, MAX_COLLAPSED_FILES),
      renderFile,
    );
    const toggle = setText(
      section,
      ".toggle-all",
      this.#isFileListExpanded ? "Show fewer" : `Show ${this.#files.length}`,
    );
    toggle.hidden = this.#files.length <= MAX_COLLAPSED_FILES;
  }
}
