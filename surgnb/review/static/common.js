// Shared by both pages: requests, DOM helpers, notices and timeline bars. Names are inserted only as text nodes.

export const getElement = (id) => document.getElementById(id);
export const buildApiUrl = (name, query = {}) => `api/${name}?${new URLSearchParams(query)}`;
export const buildPageUrl = (video) => `operation.html?${new URLSearchParams({ video })}`;
export const isEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);
export const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

const SERVER_STOPPED_MESSAGE = "surgnb review has stopped. Start it again, and open the new address that it prints.";

export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => null);
  if (!response || response.status === 403) throw new Error(SERVER_STOPPED_MESSAGE);
  if (response.ok) return response;
  const { error, code } = await response
    .json()
    .catch(() => ({ error: "The request failed. See the terminal for the error." }));
  throw Object.assign(new Error(error), { code });
}

export const getJson = async (name, query) => (await sendRequest(buildApiUrl(name, query))).json();
export const postJson = async (name, body) =>
  (await sendRequest(buildApiUrl(name), { method: "POST", body: JSON.stringify(body) })).json();

export function createElement(tag, { style, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  Object.assign(node.style, style);
  node.append(...children);
  return node;
}

export const createButton = (text, onclick, className = "") =>
  createElement("button", { type: "button", onclick, className }, text);

// Wrap a click handler so that the second click of a double click is ignored.
export const ignoreDoubleClick = (handler) => (event) => (event.detail > 1 ? undefined : handler(event));
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Open a modal dialog. Resolves to the label that was chosen from `choices`, or to "" if it was cancelled.
export function showChoiceDialog(title, content, ...choices) {
  return new Promise((resolve) => {
    const buttons = ["Cancel", ...choices].map((label, index) =>
      createButton(
        label,
        ignoreDoubleClick(() => dialog.close(index ? label : "")),
        index === choices.length ? "primary" : "",
      ),
    );
    const heading = createElement("h2", {}, title);
    const dialog = createElement("dialog", { className: "question", ariaLabel: title }, heading, content);
    dialog.append(createElement("div", { className: "actions" }, ...buttons));
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
    document.body.append(dialog);
    dialog.showModal();
  });
}

const notices = new Map();

// Replace the notice with this `key`, or remove it if `text` is empty.
// A dismissed notice stays hidden until its text changes.
export function showNotice(key, text, ...buttons) {
  if ((notices.get(key)?.text ?? "") === (text || "")) return;
  notices.get(key)?.node.remove();
  notices.delete(key);
  if (!text) return;
  const dismissButton = createButton(
    "×",
    ignoreDoubleClick(() => node.remove()),
    "plain dismiss",
  );
  dismissButton.ariaLabel = "Dismiss";
  const node = createElement(
    "div",
    { className: "notice" },
    createElement("span", {}, text),
    ...buttons,
    dismissButton,
  );
  notices.set(key, { text, node });
  getElement("notices").append(node);
}

// Run `action`, and show its error under `key` until it next succeeds.
export async function tryAction(key, action) {
  try {
    await action();
    showNotice(key, "");
    return true;
  } catch (error) {
    showNotice(key, error.message);
    return false;
  }
}

// As `tryAction`, for a user command: its error is shown again even if it was dismissed.
export function runCommand(action) {
  showNotice("command", "");
  return tryAction("command", action);
}

// Run `action` forever, with a delay of `seconds` between runs.
export async function repeatAction(key, seconds, action) {
  for (;;) {
    await tryAction(key, action);
    await sleep(seconds);
  }
}

export const showExportError = (error) =>
  showNotice("export", error && `Your edits are saved, and will be written to the table as soon as possible. ${error}`);

// Return the controls for labels that were made on a recording that has since been overwritten.
export function createDetachedPrompt(video, refreshState) {
  const createHandler = (attach) =>
    ignoreDoubleClick(() => runCommand(() => postJson("detached", { video, attach }).then(refreshState)));
  return [
    `The file of ${video} has changed since it was labelled, so its labels are set aside. Check its surgeon and date too.`,
    createButton("Same operation: use the labels", createHandler(true)),
    createButton("Another operation: keep them aside", createHandler(false)),
  ];
}

// Return a map from phase id to name and colour.
export const indexPhases = ({ phases, out_of_body }) =>
  new Map([...phases, { id: out_of_body, name: out_of_body, colour: "#1c2430" }].map((phase) => [phase.id, phase]));

export function showCohortNotices(cohort, refreshState) {
  const resolveEdits = (restore) => runCommand(() => postJson("settle", { restore }).then(refreshState));
  const names =
    cohort.reverted_videos.slice(0, 8).join(", ") + (cohort.reverted_videos.length > 8 ? " and others" : "");
  showNotice(
    "undone",
    names && `The cohort's tables have lost edits to ${names}. A spreadsheet may have saved an older copy.`,
    createButton("Bring them back", () => resolveEdits(true), "primary"),
    createButton("Keep the tables as they are", () => resolveEdits(false)),
  );
  showNotice("job", cohort.job.errors.join(" "));
  showNotice("repair", cohort.repair_message);
  showExportError(cohort.export_error);
}

// Format `time` in seconds as H:MM:SS, with `decimals` fractional digits.
export function formatTime(time, decimals = 0) {
  const wholeSeconds = Math.floor(time + 1e-4);
  const padTwoDigits = (number) => String(number).padStart(2, "0");
  const fractionDigits = String(Math.floor((time + 1e-4 - wholeSeconds) * 10 ** decimals)).padStart(decimals, "0");
  return `${Math.floor(wholeSeconds / 3600)}:${padTwoDigits(Math.floor(wholeSeconds / 60) % 60)}:${padTwoDigits(wholeSeconds % 60)}${decimals ? `.${fractionDigits}` : ""}`;
}

const STATUS_LABELS = { unlabelled: "Not labelled", proposed: "Proposed", started: "Started", reviewed: "Reviewed" };
export const createStatusBadge = (status) =>
  createElement("span", { className: `status ${status}` }, STATUS_LABELS[status]);
export const createSwatch = (colour) => createElement("span", { className: "swatch", style: { background: colour } });

// Create an element for the interval `start` to `end`, positioned within the visible range `from` to `to`.
export function createSpan(start, end, from, to, { className = "", title = "", style } = {}) {
  const toPercentage = (time) => (100 * (clamp(time, from, to) - from)) / (to - from);
  const position = { left: `${toPercentage(start)}%`, width: `${toPercentage(end) - toPercentage(start)}%` };
  return createElement("div", { className: `span ${className}`, title, style: { ...position, ...style } });
}

export function createPhaseBar(segments, duration, phases) {
  const spans = segments.map(([phase, start, end]) =>
    createSpan(start, end, 0, duration, {
      title: phases.get(phase)?.name,
      style: { background: phases.get(phase)?.colour ?? "#7c8694" },
    }),
  );
  return createElement("div", { className: "ribbon" }, ...spans);
}

// Return whether a key `event` targets an input or a dialog, and so is not a shortcut.
export const isTyping = (event) => event.target.matches("input, select") || document.querySelector("dialog[open]");
