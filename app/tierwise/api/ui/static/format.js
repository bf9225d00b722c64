// Formatters for numbers, currency and timestamps.

const createNumberFormatter = (options) => new Intl.NumberFormat("en-US", options).format;
const USD = { style: "currency", currency: "USD", signDisplay: "negative" };
const formatCents = createNumberFormatter(USD);
const formatFractionalUsd = createNumberFormatter({
  ...USD,
  minimumSignificantDigits: 2,
  maximumSignificantDigits: 3,
});

export const formatCount = createNumberFormatter({ maximumFractionDigits: 0 });
export const formatPercent = createNumberFormatter({
  style: "percent",
  maximumFractionDigits: 2,
  roundingPriority: "lessPrecision",
  maximumSignificantDigits: 3,
  signDisplay: "negative",
});
export const formatCompactUsd = createNumberFormatter({
  ...USD,
  notation: "compact",
  maximumSignificantDigits: 3,
});

/** Scores cluster just below 1, where distinguishing them needs more decimal places. */
export function formatScore(value) {
  const decimalPlaces = Math.min(9, Math.max(4, 1 - Math.floor(Math.log10(1 - value))));
  return String(Number(value.toFixed(decimalPlaces)));
}

export const formatUsd = (usd) =>
  (usd && Math.abs(usd) < 1 ? formatFractionalUsd : formatCents)(usd);
export const formatInterval = ({ low, high }) => `${formatPercent(low)} to ${formatPercent(high)}`;
export const hasDistinctBounds = ({ low, high }) =>
  low !== null && formatPercent(low) !== formatPercent(high);
export const formatCountWithNoun = (count, noun) =>
  `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatLatency = (seconds) =>
  seconds < 1 ? `${formatCount(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

function createDateFormatter(options) {
  const { format } = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (seconds) => format(seconds * 1000);
}

const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "2-digit", minute: "2-digit" };
export const formatDay = createDateFormatter(DAY);
export const formatMinute = createDateFormatter(MINUTE);
export const formatSecond = createDateFormatter({ ...MINUTE, second: "2-digit" });
export const formatDayAndMinute = createDateFormatter({ ...DAY, ...MINUTE });
export const formatTimestamp = createDateFormatter({ ...DAY, ...MINUTE, second: "2-digit" });
