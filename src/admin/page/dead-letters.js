// The paginated list of a listener's dead letters.

import { createElement, createTimeElement, findElement, renderList, setText } from "./dom.js";
import { formatCount, formatNumber, formatReplaySummary } from "./format.js";

const PAGE_SIZE = 4;
const MAX_CELL_LENGTH = 2000;

/** @param {string} text */
const truncateText = (text) => (text.length > MAX_CELL_LENGTH ? `${text.slice(0, MAX_CELL_LENGTH)}…` : text);

/** @param {import("./api.js").DeadLetter} deadLetter */
function renderDeadLetter(deadLetter) {
  const cells =
    deadLetter.raw === null ? Object.entries(deadLetter.row) : [/** @type {const} */ (["raw text", deadLetter.raw])];
  const row = cells.flatMap(([column, value]) => [
    createElement("dt", "", column),
    value === null ? createElement("dd", "null", "NULL") : createElement("dd", "", truncateText(value)),
  ]);
  const description = deadLetter.answer === null ? deadLetter.reason : `${deadLetter.reason}: ${deadLetter.answer}`;
  const summary = createElement(
    "summary",
    "entry",
    createElement("span", "entry-title", deadLetter.place),
    createTimeElement(deadLetter.parkedAt),
  );
  summary.append(createElement("span", "entry-detail", description));
  return createElement("li", "", createElement("details", "", summary, createElement("dl", "row", ...row)));
}

export class DeadLetterList {
  /** The first id of each page up to and including the current page. */
  #pageStartIds = [0];
  /** @type {number | null} */
  #nextId = null;
  #totalCount = 0;
  /** Changes whenever the list may have changed. */
  #version = "";

  /**
   * @param {HTMLElement} root
   * @param {import("./card.js").Card} card
   */
  constructor(root, card) {
    this.root = root;
    this.client = card.client;
    card.bindButton(
      ".replay",
      "Replaying…",
      async () => `Replayed: ${formatReplaySummary(await this.client.replayDeadLetters())}.`,
    );
    card.bindButton(".drop", "", async () => {
      if (!confirm(`Delete ${formatCount(this.#totalCount, "dead letter")} of "${card.name}" permanently?`)) return "";
      return `Dropped ${formatCount((await this.client.dropDeadLetters()).dropped, "row")}.`;
    });
    findElement(root, ".previous").addEventListener("click", () => this.#loadPage(this.#pageStartIds.slice(0, -1)));
    findElement(root, ".next").addEventListener("click", () =>
      this.#loadPage([...this.#pageStartIds, this.#nextId ?? 0]),
    );
  }

  /** @param {import("./api.js").Listener} listener */
  renderStatus({ deadLetters, parked }) {
    this.root.hidden = deadLetters === 0;
    this.#totalCount = deadLetters;
    setText(this.root, ".total", formatNumber(deadLetters));
    const version = `${deadLetters} ${parked}`;
    if (version === this.#version) return;
    this.#version = version;
    this.#loadPage(deadLetters ? this.#pageStartIds : [0]);
  }

  /** @param {number[]} pageStartIds */
  async #loadPage(pageStartIds) {
    try {
      const page = await this.client.listDeadLetters(pageStartIds.at(-1) ?? 0, PAGE_SIZE);
      this.#pageStartIds = pageStartIds;
      this.#nextId = page.next;
      renderList(findElement(this.root, "ul"), page.letters, renderDeadLetter);
      findElement(this.root, "nav").hidden = pageStartIds.length <= 1 && page.next === null;
      findElement(this.root, ".previous").toggleAttribute("disabled", pageStartIds.length <= 1);
      findElement(this.root, ".next").toggleAttribute("disabled", page.next === null);
    } catch {
      // The next refresh retries, and reports the error if the agent is unreachable.
      this.#version = "";
    }
  }
}
