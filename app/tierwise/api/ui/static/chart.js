// Chart primitives: axes, and a tooltip that follows the pointer or the arrow keys.
// Coordinates are fractions of the plot area from its bottom left, so no layout is measured.

import { h, scheduleRender } from "./dom.js";

const clamp = (fraction) => Math.min(1, Math.max(0, fraction));
const toLeftOffset = (x) => `${(100 * clamp(x)).toFixed(3)}%`;
const toTopOffset = (y) => toLeftOffset(1 - y);

export const renderRect = (className, x0, x1, y0, y1) =>
  h(`rect.${className}`, {
    x: toLeftOffset(x0),
    y: toTopOffset(y1),
    width: toLeftOffset(clamp(x1) - clamp(x0)),
    height: toLeftOffset(clamp(y1) - clamp(y0)),
  });

export const renderLine = (className, x0, y0, x1, y1) =>
  h(`line.${className}`, {
    x1: toLeftOffset(x0),
    y1: toTopOffset(y0),
    x2: toLeftOffset(x1),
    y2: toTopOffset(y1),
  });

export const renderPoint = (className, x, y) =>
  h(`circle.${className}`, { cx: toLeftOffset(x), cy: toTopOffset(y), r: 4 });

export const renderPath = (className, points) =>
  h(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
    h(`path.${className}`, {
      d: `M${points.map(([x, y]) => `${clamp(x)} ${1 - clamp(y)}`).join("L")}`,
    }),
  );

export const renderLegend = (...entries) =>
  h(
    "ul.legend",
    entries.filter(Boolean).map(([className, text]) => h("li", h(`i.${className}`), text)),
  );

/** Returns a linear scale from `minimum` to `maximum`, extended to round tick values. */
export function createScale(minimum, maximum, format) {
  const approximateStep = (maximum - minimum || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(approximateStep));
  const step =
    unit * [1, 2, 2.5, 5, 10].find((multiple) => multiple * unit >= approximateStep * 0.999);
  const firstStep = Math.floor(minimum / step);
  const stepCount = Math.max(1, Math.ceil(maximum / step - 1e-9) - firstStep);
  const y = (value) => (value / step - firstStep) / stepCount;
  y.ticks = Array.from({ length: stepCount + 1 }, (_, index) => [
    index / stepCount,
    format((firstStep + index) * step),
  ]);
  return y;
}

let selection = {}; // the chart label and segment index whose tooltip is visible

function selectSegment(label, index) {
  if (selection.label === label && selection.index === index) return;
  selection = { label, index };
  scheduleRender();
}

function buildEventHandlers(label, segments) {
  const handlePointer = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const x = (event.clientX - left) / width;
    const distances = segments.map(({ from, to }) => Math.max(from - x, x - to));
    selectSegment(label, distances.indexOf(Math.min(...distances)));
  };
  const onkeydown = (event) => {
    const lastIndex = segments.length - 1;
    const currentIndex = selection.label === label ? selection.index : lastIndex + 1;
    const nextIndex = {
      ArrowLeft: currentIndex - 1,
      ArrowRight: currentIndex + 1,
      Home: 0,
      End: lastIndex,
    }[event.key];
    if (event.key === "Escape") selectSegment();
    if (nextIndex === undefined) return;
    event.preventDefault();
    selectSegment(label, Math.min(lastIndex, Math.max(0, nextIndex)));
  };
  const onpointerleave = (event) => event.pointerType === "mouse" && selectSegment();
  return {
    onpointermove: handlePointer,
    onpointerdown: handlePointer,
    onpointerleave,
    onblur: () => selectSegment(),
    onkeydown,
  };
}

function renderTooltip({ from, to, title, rows }) {
  const middle = (clamp(from) + clamp(to)) / 2;
  const positionStyle =
    middle < 0.5
      ? { left: `min(${toLeftOffset(to)} + 8px, 100% - 230px)` }
      : { right: `min(${toLeftOffset(1 - from)} + 8px, 100% - 230px)` };
  return h(
    "div.tooltip",
    { style: positionStyle },
    h("b", title),
    rows.map(([name, value]) => h("div", h("span", name), value)),
  );
}

/** Each segment is `{from, to, title, rows}`, and each tick `[position, text]`. */
export function renderChart({ label, y, xTicks, marks, segments }) {
  const segment = selection.label === label && segments[selection.index];
  const ariaAttributes = {
    tabindex: 0,
    role: "group",
    "aria-label": `${label}. The arrow keys read its values.`,
  };
  return h(
    "div.chart",
    { ...ariaAttributes, ...buildEventHandlers(label, segments) },
    h(
      "svg.plot",
      { "aria-hidden": "true" },
      y.ticks.map(([position, text]) => [
        renderLine("grid", 0, position, 1, position),
        h("text.y", { x: -8, y: toTopOffset(position) }, text),
      ]),
      h(
        "g.x",
        xTicks.map(([position, text]) =>
          h("text", { x: toLeftOffset(position), y: "100%", dy: 19 }, text),
        ),
      ),
      h("g", marks),
      segment && renderRect("cursor", segment.from, segment.to, 0, 1),
    ),
    h("div", { role: "status" }, segment && renderTooltip(segment)),
  );
}
