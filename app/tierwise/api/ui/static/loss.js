// The rate that a route's tolerance bounds: regression or disagreement, by `audit.metric`.

import { createScale } from "./chart.js";
import { formatCount, formatInterval, formatPercent } from "./format.js";

export const getMetricTitle = (metric) => (metric === "regression" ? "Regression" : "Disagreement");

/** Scales to the point estimates. The wide interval of a small sample may be clipped. */
export function createLossScale(samples, tolerance) {
  const estimates = samples.map(({ regression }) => regression);
  const maximum = Math.max(tolerance * 1.6, ...estimates.map(({ estimate }) => estimate * 1.2));
  const upperBounds = estimates.map(({ high }) => Math.min(high, maximum * 1.6));
  const minimum = Math.min(0, ...estimates.map(({ estimate }) => estimate * 1.2));
  return createScale(
    Math.max(-1, minimum),
    Math.min(1, Math.max(maximum, ...upperBounds)),
    formatPercent,
  );
}

/** Returns the titles and values that describe a time period or a score band. */
export const buildLossRows = ({ regression, disagreement }, metric) => [
  [getMetricTitle(metric), formatPercent(regression.estimate)],
  ["95% interval", formatInterval(regression)],
  ...(metric === "regression"
    ? [
        ["Worse", formatPercent(regression.worse)],
        ["Better", formatPercent(regression.better)],
      ]
    : []),
  ["Audits", formatCount(disagreement.n)],
];
