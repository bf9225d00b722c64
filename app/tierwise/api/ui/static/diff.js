// Highlights the tokens in which two responses differ.

import { h } from "./dom.js";
import { formatCountWithNoun, sum } from "./format.js";

const MAX_EDIT_DISTANCE = 1000; // tokens
const CONTEXT_LENGTH = 80; // characters shown on each side of a difference

const tokenizeText = (text) => text.match(/[\p{L}\p{N}_]+|\s+|./gsu) ?? [];

/**
 * Returns the common runs of two token lists as `[leftIndex, rightIndex, length]`, by Myers's
 * algorithm, or null if their edit distance exceeds `MAX_EDIT_DISTANCE`.
 */
function findCommonRuns(left, right) {
  const paths = new Map([[1, { end: 0 }]]); // the furthest path on each diagonal
  for (let distance = 0; distance <= MAX_EDIT_DISTANCE; distance++) {
    for (let diagonal = -distance; diagonal <= distance; diagonal += 2) {
      const [deletion, insertion] = [paths.get(diagonal - 1), paths.get(diagonal + 1)];
      const isInsertion = !deletion || (insertion && deletion.end < insertion.end);
      const start = isInsertion ? insertion.end : deletion.end + 1;
      let end = start;
      while (end < left.length && left[end] === right[end - diagonal]) end++;
      let { lastRun } = isInsertion ? insertion : deletion;
      if (end > start) lastRun = { run: [start, start - diagonal, end - start], previous: lastRun };
      paths.set(diagonal, { end, lastRun });
      if (end >= left.length && end - diagonal >= right.length) return listRuns(lastRun);
    }
  }
  return null;
}

function listRuns(lastRun) {
  const runs = [];
  for (let node = lastRun; node; node = node.previous) runs.push(node.run);
  return runs.reverse();
}

/** Returns the common prefix and suffix, in the format of `findCommonRuns`. */
function findCommonEnds(left, right) {
  const maxLength = Math.min(left.length, right.length);
  let [prefix, suffix] = [0, 0];
  while (prefix < maxLength && left[prefix] === right[prefix]) prefix++;
  while (prefix + suffix < maxLength && left.at(-1 - suffix) === right.at(-1 - suffix)) suffix++;
  return [
    [0, 0, prefix],
    [left.length - suffix, right.length - suffix, suffix],
  ];
}

/** Splits `text` into `{common}` and `{changed}` segments, or returns one plain `{text}`. */
export function computeSegments(text, otherText) {
  const [tokens, otherTokens] = [tokenizeText(text), tokenizeText(otherText)];
  const runs = findCommonRuns(tokens, otherTokens) ?? findCommonEnds(tokens, otherTokens);
  const segments = [];
  let index = 0;
  for (const [start, , length] of [...runs, [tokens.length, 0, 0]]) {
    if (start > index) segments.push({ changed: tokens.slice(index, start).join("") });
    index = start + length;
    if (length) segments.push({ common: tokens.slice(start, index).join("") });
  }
  const commonCount = sum(runs.map(([, , length]) => length));
  // Marks on mostly different texts are noise.
  return 2 * commonCount < Math.min(tokens.length, otherTokens.length) ? [{ text }] : segments;
}

/** Collapses the middle of a long common segment, so that the next difference is in view. */
function renderCommonText(text) {
  const lines = text.split("\n");
  const head = lines.slice(0, 3).join("\n").slice(0, CONTEXT_LENGTH).replace(/\p{Cs}$/u, "");
  const tail = lines.slice(-3).join("\n").slice(-CONTEXT_LENGTH).replace(/^\p{Cs}/u, "");
  if (text.length < 3 * CONTEXT_LENGTH && lines.length < 9) return text;
  const hidden = text.slice(head.length, text.length - tail.length);
  const title = formatCountWithNoun(hidden.length, "identical character");
  return [head, h("details", h("summary", title), hidden), tail];
}

export const renderSegments = (segments) =>
  segments.map(({ text, common, changed }) =>
    changed ? h("mark", changed) : (text ?? renderCommonText(common)),
  );
