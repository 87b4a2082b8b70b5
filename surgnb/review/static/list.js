// The list of operations, and the model panel.

import {
  buildPageUrl,
  createButton,
  createDetachedPrompt,
  createElement,
  createPhaseBar,
  createStatusBadge,
  createSwatch,
  formatCount,
  formatTime,
  getElement,
  getJson,
  ignoreDoubleClick,
  indexPhases,
  isEqual,
  isTyping,
  postJson,
  repeatAction,
  runCommand,
  showChoiceDialog,
  showCohortNotices,
  showNotice,
  sleep,
  tryAction,
} from "./common.js";
import { EditQueue } from "./edit-queue.js";
import { openPhaseDialog } from "./phase-dialog.js";
import { sumSeconds } from "./segments.js";

const DETAIL_COLUMNS = ["surgeon", "date", "site"];
const REJECTED_CODES = ["ambiguous_date", "invalid_date", "unknown_video"];
const rows = new Map();
const unsavedValues = new Map(); // by input element
let cohort;
let editQueue;
let saveCount = 0;

function showFieldError(input, message) {
  input.ariaInvalid = String(Boolean(message));
  input.nextSibling.textContent = message;
}

async function saveDetail(input, video, column) {
  const isSending = unsavedValues.has(input);
  unsavedValues.set(input, input.value);
  if (isSending) return;
  while (unsavedValues.has(input)) {
    const value = unsavedValues.get(input);
    const isAnswered = await tryAction("detail", () =>
      postJson("detail", { video, column, value }).then(
        () => showFieldError(input, ""),
        (error) => (REJECTED_CODES.includes(error.code) ? showFieldError(input, error.message) : Promise.reject(error)),
      ),
    );
    if (!isAnswered) await sleep(1);
    else if (unsavedValues.get(input) === value) unsavedValues.delete(input);
    saveCount += 1;
  }
}

// A name is saved as it is typed. A date is saved when it is complete, since its first characters can parse as another date.
function createDetailInput(video, column) {
  const input = createElement("input", { ariaLabel: `${column} of ${video}`, autocomplete: "off" });
  const saveValue = () => saveDetail(input, video, column);
  if (column === "date") {
    const oninput = () => /^\d{4}-\d\d-\d\d$/.test(input.value) && saveValue();
    Object.assign(input, { placeholder: "YYYY-MM-DD", onchange: saveValue, oninput });
  } else {
    Object.assign(input, { placeholder: column, oninput: saveValue }).setAttribute("list", `${column}-names`);
  }
  input.addEventListener("keydown", (event) => {
    if (["Enter", "Escape"].includes(event.key) && !event.isComposing) input.blur();
  });
  return input;
}

async function removeOperation(video) {
  const text =
    "It leaves the list, training and reports, with its labels. Its file is not deleted, and you can restore it.";
  if (await showChoiceDialog(`Remove ${video}?`, createElement("p", {}, text), "Remove"))
    await runCommand(() => postJson("remove", { video }).then(refreshState));
}

function createRow(video) {
  const cells = ["operation", "state", "phases", "length", "doubt"].map((className) =>
    createElement("td", { className }),
  );
  const inputs = DETAIL_COLUMNS.map((column) => createDetailInput(video, column));
  const details = inputs.map((input) =>
    createElement("td", { className: "detail" }, input, createElement("div", { className: "error" })),
  );
  const remove = createButton("Remove", () => removeOperation(video), "plain");
  remove.ariaLabel = `Remove ${video}`;
  const node = createElement("tr", {}, ...cells, ...details, createElement("td", { className: "remove" }, remove));
  const warning = createElement("div", { className: "error" });
  cells[0].append(createElement("a", { href: buildPageUrl(video) }, video), warning);
  return { node, cells, inputs, warning };
}

function updateRow(row, operation, phases) {
  for (const [index, input] of row.inputs.entries()) {
    const value = operation[DETAIL_COLUMNS[index]];
    const isEditing = input === document.activeElement || unsavedValues.has(input) || input.ariaInvalid === "true";
    if (!isEditing && input.value !== value) input.value = value;
  }
  if (isEqual(row.renderedState, [operation, cohort.phases])) return;
  row.renderedState = [operation, cohort.phases];
  const [, status, timeline, length, uncertainty] = row.cells;
  const prompt = operation.has_detached_labels ? createDetachedPrompt(operation.video, refreshState) : [];
  row.warning.replaceChildren(operation.error || operation.warnings.join(" "), " ", ...prompt);
  const percentage = Math.round((100 * sumSeconds(operation.segments)) / operation.duration);
  const coverage = operation.segments.length && percentage < 95 ? `${percentage}% labelled` : "";
  status.replaceChildren(createStatusBadge(operation.status), createElement("div", { className: "quiet" }, coverage));
  timeline.replaceChildren(
    createPhaseBar(operation.segments, operation.duration ?? operation.segments.at(-1)?.[2], phases),
  );
  length.textContent = operation.duration ? formatTime(operation.duration) : "";
  uncertainty.textContent =
    operation.status === "proposed" || operation.uncertain_fraction
      ? `${Math.round(100 * operation.uncertain_fraction)}%`
      : "";
}

function filterRows() {
  const query = getElement("search").value.toLowerCase();
  for (const operation of cohort.operations) {
    const text = ["video", ...DETAIL_COLUMNS].map((column) => operation[column]).join(" ");
    const isMatch = text.toLowerCase().includes(query) && ["", operation.status].includes(getElement("filter").value);
    const { node } = rows.get(operation.video);
    node.hidden = !isMatch && !node.contains(document.activeElement);
  }
}

// Rows that stay are not recreated, so that a field keeps its focus and its text when the list changes.
function showRows(phases) {
  const videos = new Set(cohort.operations.map((operation) => operation.video));
  for (const [video, { node }] of rows) if (!videos.has(video) && rows.delete(video)) node.remove();
  let nextNode = getElement("rows").firstChild;
  for (const operation of cohort.operations) {
    if (!rows.has(operation.video)) rows.set(operation.video, createRow(operation.video));
    const row = rows.get(operation.video);
    if (row.node === nextNode) nextNode = nextNode.nextSibling;
    else getElement("rows").insertBefore(row.node, nextNode);
    updateRow(row, operation, phases);
  }
  for (const column of ["surgeon", "site"]) {
    if (document.activeElement.list?.id === `${column}-names`) continue;
    const names = new Set(cohort.operations.map((operation) => operation[column]));
    getElement(`${column}-names`).replaceChildren(...[...names].map((value) => createElement("option", { value })));
  }
  filterRows();
}

function showRemovedOperations(previous) {
  if (isEqual(previous, cohort.removed)) return;
  const items = cohort.removed.map((video) => {
    const restore = createButton(
      "Restore",
      ignoreDoubleClick(() => runCommand(() => postJson("restore", { video }).then(refreshState))),
      "plain",
    );
    return createElement("li", {}, video, Object.assign(restore, { ariaLabel: `Restore ${video}` }));
  });
  getElement("removed").hidden = !items.length;
  getElement("removed-list").replaceChildren(...items);
}

async function rescanSources() {
  getElement("rescan").disabled = true;
  showNotice("rescan", "Scanning…");
  const isDone = await runCommand(async () => {
    const { added, errors } = await postJson("rescan", {});
    await refreshState();
    showNotice("rescan", [`Rescan found ${formatCount(added.length, "new operation")}.`, ...errors].join(" "));
  });
  if (!isDone) showNotice("rescan", "");
  getElement("rescan").disabled = false;
}

function showModel(reviewedCount) {
  const { job, model } = cohort;
  const kind = model.model === "model-quick" ? "Quick model" : "Full model";
  const trained = `${kind} · Trained on ${formatCount(model.trained_on, "reviewed operation")}`;
  const untrained = reviewedCount
    ? "Train, and it proposes phases for the next three."
    : "Review one operation, and then train.";
  const unknown = "Its accuracy is not known yet. That needs more reviewed operations.";
  getElement("model-name").textContent = model.trained_on
    ? trained
    : model.model
      ? "The model that you gave"
      : "None yet";
  getElement("model-note").textContent = model.model
    ? model.expectation || (model.trained_on ? unknown : "")
    : untrained;
  getElement("job").hidden = !job.running;
  const steps = job.bars.map(([step, done, total]) => `${step} (${done} of ${total})`);
  getElement("job-text").textContent = [job.stage, ...steps].join(": ");
  const [, done, total] = job.bars.find(([, , total]) => total > 1) ?? [];
  if (total) getElement("job-bar").value = done / total;
  else getElement("job-bar").removeAttribute("value");
  for (const jobButton of document.querySelectorAll("[data-job]")) {
    jobButton.hidden = job.running !== (jobButton.dataset.job === "stop");
    jobButton.disabled =
      { quick: !reviewedCount, full: !reviewedCount, all: !model.model }[jobButton.dataset.job] ?? false;
  }
}

async function refreshState() {
  const previousSaveCount = saveCount;
  const response = await getJson("cohort");
  if (previousSaveCount !== saveCount && cohort) return; // the response may predate the last save
  const isFirstLoad = !cohort;
  const previousRemoved = cohort?.removed;
  cohort = response;
  const reviewedCount = cohort.operations.filter((operation) => operation.status === "reviewed").length;
  document.title = `${cohort.name} · surgnb review`;
  getElement("name").textContent = cohort.name;
  getElement("count").textContent = `${reviewedCount} of ${cohort.operations.length} reviewed`;
  getElement("next-name").textContent = cohort.next?.video ?? "Nothing is left";
  getElement("next-why").textContent = cohort.next?.reason ?? "Every operation that can be read is reviewed.";
  Object.assign(getElement("next"), { hidden: !cohort.next, href: buildPageUrl(cohort.next?.video) });
  getElement("legend").replaceChildren(
    ...cohort.phases.map(({ name, colour }) => createElement("li", {}, createSwatch(colour), name)),
  );
  const command = `surgnb phase report "${cohort.directory}" --out report`;
  if (getElement("report").textContent !== command) getElement("report").textContent = command;
  showCohortNotices(cohort, refreshState);
  showModel(reviewedCount);
  showRows(indexPhases(cohort));
  showRemovedOperations(previousRemoved);
  editQueue ??= new EditQueue(cohort.key);
  editQueue.flushEdits();
  if (isFirstLoad && !cohort.phases.length) openPhaseDialog(cohort, refreshState);
}

for (const jobButton of document.querySelectorAll("[data-job]")) {
  jobButton.onclick = ignoreDoubleClick(() =>
    runCommand(() => postJson("job", { kind: jobButton.dataset.job }).then(refreshState)),
  );
}
getElement("name-phases").onclick = () => openPhaseDialog(cohort, refreshState);
getElement("rescan").onclick = rescanSources;
getElement("search").oninput = filterRows;
getElement("filter").oninput = filterRows;
addEventListener("keydown", (event) => {
  if (isTyping(event) || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = { n: getElement("next"), t: document.querySelector("[data-job=quick]") }[event.key.toLowerCase()];
  if (target && !target.hidden) target.click();
});
addEventListener("beforeunload", (event) => unsavedValues.size && event.preventDefault());
repeatAction("server", 1, refreshState);
