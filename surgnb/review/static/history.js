// The dialog that lists an operation's versions, a page at a time.

import {
  createButton,
  createElement,
  createPhaseBar,
  formatTime,
  getElement,
  getJson,
  ignoreDoubleClick,
  runCommand,
  showChoiceDialog,
} from "./common.js";
import { fillGaps, isReviewed, setReviewed } from "./segments.js";

const AUTHORS = {
  browser: "edited here",
  model: "proposed by the model",
  file: "read from a file",
  "restored proposal": "back to a proposal",
  "phase change": "the list of phases changed",
  "recording change": "the recording changed",
};

function describeChanges({ value, changes, change_count, was_reviewed }) {
  const lines = changes.map(
    ([from, to, start, end]) => `${formatTime(start, 2)} to ${formatTime(end, 2)}: ${from} → ${to}`,
  );
  if (change_count > changes.length) lines.push(`and ${change_count - changes.length} more`);
  if (isReviewed(value) !== was_reviewed) lines.push(was_reviewed ? "No longer reviewed" : "Marked as reviewed");
  return lines.length ? lines : ["No label changed"];
}

async function restoreVersion({ labels, player }, value) {
  getElement("history").close();
  let segments = fillGaps(value, player.duration);
  if (isReviewed(labels.segments) && !isReviewed(segments)) {
    const content = createElement("p", {}, "This operation is marked as reviewed, and that version was not.");
    const choice = await showChoiceDialog(
      "Go back to this version?",
      content,
      "Restore as not reviewed",
      "Restore as reviewed",
    );
    if (!choice) return;
    segments = setReviewed(segments, choice === "Restore as reviewed");
  }
  labels.applyEdit(segments);
}

async function loadVersionPage(pageState, query) {
  const { versions, has_more } = await getJson("versions", { video: pageState.labels.video, ...query });
  const buttons = versions.map((version) => {
    const title = `${new Date(1000 * version.time).toLocaleString()}, ${AUTHORS[version.author]}`;
    const choice = createButton(
      title,
      ignoreDoubleClick(() => restoreVersion(pageState, version.value)),
    );
    const lines = describeChanges(version).map((line) => createElement("span", { className: "quiet change" }, line));
    choice.append(...lines, createPhaseBar(version.value, pageState.player.duration, pageState.phases));
    return choice;
  });
  getElement("versions")[query.before ? "append" : "replaceChildren"](...buttons);
  Object.assign(getElement("older"), { hidden: !has_more, disabled: false });
  getElement("older").onclick = async () => {
    getElement("older").disabled = true;
    const shownCount = getElement("versions").children.length;
    await runCommand(() => loadVersionPage(pageState, { before: versions.at(-1).number }));
    getElement("older").disabled = false;
    getElement("versions").children[shownCount]?.focus();
  };
}

// Open the history dialog. `pageState` contains the labels, the player and the phases.
export async function showHistory(pageState) {
  await loadVersionPage(pageState, {});
  getElement("history").showModal();
}
