// Plots a listener's throughput over the last few minutes, and shows the value under the pointer.

import { findElement, setText } from "./dom.js";
import { formatDuration, formatNumber, formatRate } from "./format.js";

const WIDTH = 1000;
const HEIGHT = 100;
/** The time axis covers the recorded history, but at least this many seconds. */
const MIN_SPAN_SECONDS = 60;

/**
 * Returns the smallest round axis limit that is at least `value`.
 * @param {number} value
 */
function roundUpAxisMax(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 5, 6, 8].find((factor) => factor * power >= value) ?? 10);
}

export class Plot {
  /** @type {number[]} */
  #history = [];
  #rate = 0;
  /**
   * The pointer position, from 0 at the right edge to 1 at the left.
   * @type {number | null}
   */
  #pointerPosition = null;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.root = root;
    const svg = findElement(root, "svg");
    svg.addEventListener("pointermove", (event) => {
      const bounds = svg.getBoundingClientRect();
      this.#pointerPosition = (bounds.right - event.clientX) / bounds.width;
      this.#drawPlot();
    });
    svg.addEventListener("pointerleave", () => {
      this.#pointerPosition = null;
      this.#drawPlot();
    });
  }

  /** @param {import("./api.js").Listener} listener */
  renderStatus(listener) {
    this.#history = listener.history;
    this.#rate = listener.rate;
    this.#drawPlot();
  }

  #drawPlot() {
    const samples = this.#history.toReversed();
    const spanSeconds = Math.max(MIN_SPAN_SECONDS, samples.length);
    const axisMax = roundUpAxisMax(Math.max(10, ...samples));
    const getX = (/** @type {number} */ age) => (WIDTH * (1 - age / (spanSeconds - 1))).toFixed(1);
    const points = samples.map((value, age) => `${getX(age)} ${(HEIGHT * (1 - value / axisMax)).toFixed(1)}`);
    const line = points.length ? `M${points.join("L")}` : "";
    findElement(this.root, ".line").setAttribute("d", line);
    findElement(this.root, ".area").setAttribute("d", line && `${line}V${HEIGHT}H${WIDTH}z`);
    setText(this.root, ".axis-max", formatNumber(axisMax));
    setText(this.root, ".time-span", `${formatDuration(spanSeconds)} ago`);

    const age = this.#pointerPosition === null ? -1 : Math.round(this.#pointerPosition * (spanSeconds - 1));
    const hoveredRate = samples[age];
    findElement(this.root, ".cursor").setAttribute("d", hoveredRate === undefined ? "" : `M${getX(age)} 0V${HEIGHT}`);
    setText(this.root, ".current-rate", formatRate(hoveredRate ?? this.#rate));
    setText(this.root, ".unit", hoveredRate === undefined ? "rows per second" : `rows per second, ${age + 1} s ago`);
  }
}
