// Formats numbers and durations in the same way as the log.

const groupedFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export const formatNumber = (value) => (value < 1e7 ? groupedFormat : compactFormat).format(value);

/** @param {number} value */
export const formatRate = (value) => (value > 0 && value < 9.95 ? value.toFixed(1) : formatNumber(value));

/**
 * @param {number} value
 * @param {string} noun
 */
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} seconds */
export function formatDuration(seconds) {
  if (seconds < 1) return `${formatRate(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds < 10 ? Number(seconds.toFixed(1)) : Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86_400)} days`;
}

/**
 * @param {string} time
 * @param {number} now
 */
export function formatAge(time, now) {
  const seconds = Math.floor((now - Date.parse(time)) / 1000);
  return seconds < 2 ? "just now" : `${formatDuration(seconds)} ago`;
}

/** @param {import("./api.js").RowCounts} counts */
export function formatRowCounts({ delivered, parked, filtered }) {
  const parts = [`${formatNumber(delivered)} sent`];
  if (parked) parts.push(`${formatNumber(parked)} dead-lettered`);
  if (filtered) parts.push(`${formatNumber(filtered)} filtered out`);
  return parts.join(", ");
}

/** @param {import("./api.js").ReplaySummary} summary */
export function formatReplaySummary({ delivered, parked, filtered, superseded, remaining }) {
  const parts = [`${formatNumber(delivered)} sent`];
  if (parked) parts.push(`${formatNumber(parked)} dead-lettered again`);
  if (filtered) parts.push(`${formatNumber(filtered)} filtered out and deleted`);
  if (superseded) parts.push(`${formatNumber(superseded)} superseded by a newer version and deleted`);
  if (remaining) parts.push(`${formatNumber(remaining)} remaining`);
  return parts.join(", ");
}

/** @param {number[]} values */
export const sumValues = (values) => values.reduce((total, value) => total + value, 0);
