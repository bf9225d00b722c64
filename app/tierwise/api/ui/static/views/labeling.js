import { callApi, fetchJson } from "../api.js";
import { h, scheduleRender } from "../dom.js";
import { formatCount, formatCountWithNoun } from "../format.js";
import {
  renderCard,
  renderConversation,
  renderEmptyState,
  renderHeading,
  renderProgressBar,
  renderTextBlock,
  renderTable,
  renderTrueError,
} from "../components.js";
import { renderLossMetric } from "./route-status.js";
import { navigateTo } from "../navigation.js";

const MAX_DISPLAYED_ERRORS = 20;

let isBusy = false; // true until the next row renders, so that no unseen row is labelled
let notice = null;

/** Runs `action`, then reloads the sheet at the `{row}` or `{after}` that it returns. */
async function runAndReload(pageParams, action) {
  [isBusy, notice] = [true, null];
  scheduleRender();
  try {
    navigateTo({ ...pageParams, row: null, after: null, ...(await action()) });
  } catch (error) {
    [isBusy, notice] = [false, { text: error.message, failed: true }];
    scheduleRender();
  }
}

/** The second click of a double-click is ignored, as it can land on the next row. */
const createHandler = (pageParams, action) => (event) => {
  if (!isBusy && !(event?.detail > 1)) runAndReload(pageParams, action);
};

function buildRowActions(sheet, pageParams) {
  const { row, correct: previous } = sheet.case;
  const index = sheet.rows.findIndex(({ id }) => id === row);
  const getRowId = (offset) => sheet.rows.at((index + offset) % sheet.rows.length).id;
  async function submitLabel(correct) {
    try {
      await callApi("label", {}, JSON.stringify({ row, correct, previous }));
      return { after: row };
    } catch (error) {
      if (error.status !== 409) throw error;
      notice = { text: error.message, failed: true };
      // Continue half a sheet away from the other labeller, to avoid the next conflict.
      return { after: getRowId(Math.floor(sheet.rows.length / 2)) };
    }
  }
  return {
    index,
    y: createHandler(pageParams, () => submitLabel(true)),
    n: createHandler(pageParams, () => submitLabel(false)),
    b: createHandler(pageParams, () => ({ row: getRowId(-1) })),
    s: createHandler(pageParams, () => ({ row: getRowId(1) })),
  };
}

function renderRowCard(sheet, pageParams) {
  const actions = buildRowActions(sheet, pageParams);
  const renderButton = (kind, key, text, pressed) =>
    h(
      `button.${kind}`,
      { onclick: actions[key], "aria-keyshortcuts": key, "aria-pressed": pressed?.toString() },
      text,
      h("kbd", { "aria-hidden": "true" }, key.toUpperCase()),
    );
  const { row, conversation: turns, answer, correct } = sheet.case;
  return h(
    "section.card.request",
    { "aria-busy": isBusy && "true" },
    h(
      "header.card-header",
      h("h2", "Is this answer correct?"),
      h("span", `Row ${formatCount(actions.index + 1)} of ${formatCount(sheet.rows.length)}`),
    ),
    h(
      "div.request",
      { "data-key": row },
      renderConversation(turns),
      h("div.cheap", renderTextBlock("Answer", answer)),
    ),
    h(
      "div.actions.label-actions",
      { onkeydown: (event) => !(event.repeat && event.key === "Enter") },
      renderButton("good", "y", "Correct", correct === true),
      renderButton("bad", "n", "Wrong", correct === false),
      renderButton("ghost", "b", "Back"),
      renderButton("ghost", "s", "Skip"),
    ),
  );
}

function renderCreateSheetButton(sheet, pageParams) {
  const unlabelledCount = sheet?.rows.filter(({ correct }) => correct === null).length;
  async function createSheet() {
    const question = `Replace this sheet, with ${formatCountWithNoun(unlabelledCount, "row")} unlabelled?`;
    if (unlabelledCount && !sheet.outdated && !confirm(question)) return { row: sheet.case?.row };
    await callApi("sheet", { route: pageParams.route, replaces: sheet?.id }, "");
  }
  return h(
    unlabelledCount && !sheet.outdated ? "button" : "button.primary",
    { onclick: createHandler(pageParams, createSheet) },
    sheet ? "Draw a new sheet" : "Draw a sheet",
  );
}

function renderSheet(sheet, pageParams) {
  if (sheet?.case) return renderRowCard(sheet, pageParams);
  if (!sheet) {
    return h(
      "section.card",
      renderEmptyState(
        "No sheet has been drawn",
        h(
          "p",
          "A sheet is up to 200 audited answers in random order, with no verdict, score or model. Label them here, or in a spreadsheet.",
        ),
        renderCreateSheetButton(null, pageParams),
      ),
    );
  }
  const expiredCount = sheet.size - sheet.labelled;
  return h(
    "section.card",
    renderEmptyState(
      "This sheet is finished",
      h(
        "p",
        expiredCount
          ? `The text of ${formatCountWithNoun(expiredCount, "row")} expired unlabelled.`
          : "Every row has a label.",
      ),
      h(
        "div.actions",
        renderCreateSheetButton(sheet, pageParams),
        sheet.rows.length > 0 &&
          h(
            "button",
            { onclick: createHandler(pageParams, () => ({ row: sheet.rows.at(-1).id })) },
            "Review the labels",
          ),
      ),
    ),
  );
}

async function uploadCsv(file, overwrite = false) {
  const result = await fetchJson("sheet.csv", { overwrite }, file);
  const { labelled, blank, bad, superseded, conflicts } = result;
  let text = `${formatCount(labelled)} labelled, ${formatCount(blank)} left blank, ${formatCount(bad.length)} refused.`;
  if (superseded)
    text += ` ${formatCount(superseded)} changed since the export, and kept the newer label.`;
  notice = { text, bad, failed: bad.length > 0, conflictingFile: conflicts > 0 && file };
}

function renderCsvActions(pageParams) {
  async function downloadCsv() {
    const href = URL.createObjectURL(
      await (await callApi("sheet.csv", { route: pageParams.route })).blob(),
    );
    h("a", { href, download: `labels-${pageParams.route}.csv` }).click();
    URL.revokeObjectURL(href);
    return pageParams;
  }
  function onchange({ target }) {
    const [file] = target.files;
    target.value = "";
    runAndReload(pageParams, () => uploadCsv(file));
  }
  return [
    h("button", { onclick: createHandler(pageParams, downloadCsv) }, "Export CSV"),
    h(
      "label.button",
      "Import CSV",
      h("input.visually-hidden", {
        type: "file",
        accept: ".csv,.tsv,.txt",
        onchange,
      }),
    ),
  ];
}

const renderNotice = ({ text, bad = [], failed, conflictingFile }, pageParams) =>
  h(
    `div.notice.${failed ? "bad" : "good"}`,
    { role: "alert" },
    text,
    bad
      .slice(0, MAX_DISPLAYED_ERRORS)
      .map(({ line, number, reason }) => h("p", `Row ${number ?? line}: ${reason}`)),
    bad.length > MAX_DISPLAYED_ERRORS &&
      h("p", `and ${formatCount(bad.length - MAX_DISPLAYED_ERRORS)} more`),
    conflictingFile &&
      h(
        "button",
        { onclick: createHandler(pageParams, () => uploadCsv(conflictingFile, true)) },
        "Use the file's labels",
      ),
  );

function renderFeedback(byTier) {
  const rows = Object.entries(byTier).map(([tier, { correct, wrong }]) => [
    tier,
    formatCount(correct),
    formatCount(wrong),
  ]);
  return renderCard(
    "Feedback from clients",
    "Clients choose what they report. It is no random sample, so it enters no estimate.",
    rows.length
      ? renderTable(["Served by", "Correct#", "Wrong#"], rows)
      : h("p.muted", "None yet. Clients send it to ", h("code", "POST /v1/feedback"), "."),
  );
}

export default {
  title: "Labelling",
  load: ({ route, row, after }) =>
    fetchJson("sheet", { route, row, after }).finally(() => (isBusy = false)),
  getCacheTtlS: () => Infinity,
  onLeave: () => (notice = null),
  getShortcuts: ({ data, pageParams }) => (data?.case ? buildRowActions(data, pageParams) : {}),
  render: ({ data: sheet, route: { status, metric }, pageParams }) => [
    renderHeading(
      "Blind labelling",
      "Disagreement is not error: both models can be wrong together. Your labels measure that.",
      sheet && renderCsvActions(pageParams),
      sheet?.case && renderCreateSheetButton(sheet, pageParams),
    ),
    h(
      "div.stack.notices",
      sheet?.outdated &&
        h("p.notice.warn", "This sheet is outdated: the route has changed since it was drawn."),
      notice && renderNotice(notice, pageParams),
    ),
    h(
      "div.with-aside",
      renderSheet(sheet, pageParams),
      h(
        "div.stack",
        h(
          "section.card.metrics",
          sheet &&
            h(
              "div.metric",
              h("h3", "This sheet"),
              h("strong", `${formatCount(sheet.labelled)} of ${formatCount(sheet.size)}`),
              renderProgressBar("Rows labelled", sheet.labelled, sheet.size),
            ),
          renderTrueError(
            status.true_error,
            "It appears once the labels cover both agreements and disagreements.",
          ),
          renderLossMetric(status, metric),
        ),
        renderFeedback(status.feedback),
      ),
    ),
  ],
};
