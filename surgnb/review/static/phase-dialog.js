// The dialog in which phases are inserted, moved, renamed, merged and deleted. A row keeps its phase's id.

import {
  createButton,
  createElement,
  formatCount,
  formatTime,
  ignoreDoubleClick,
  postJson,
  runCommand,
  showChoiceDialog,
  showNotice,
} from "./common.js";
import { UNLABELLED } from "./segments.js";

// The digits, and then the letters that are not bound to another shortcut.
export const PHASE_KEYS = [..."1234567890qweyipasfzxcvm"];

function describeRelabelling({ kind, old, new: target, seconds, videos, reviewed_count }) {
  const amount = `${formatTime(seconds)} in ${formatCount(videos.length, "operation")} (${reviewed_count} reviewed)`;
  const result = kind === "delete" ? "unlabelled" : `“${target}”`;
  const verb = { rename: "Rename", merge: "Merge", delete: "Delete" }[kind];
  return `${verb} “${old}”: ${amount} becomes ${result}.`;
}

async function undoPhaseChange(refreshState) {
  await postJson("undo_phases", {});
  showNotice("phases", "");
  await refreshState();
}

function createIconButton(symbol, label, onclick) {
  return Object.assign(createButton(symbol, onclick, "icon"), { ariaLabel: label, title: label });
}

class PhaseDialog {
  rows = []; // each has a node, an input, an id unless it is new, and a replacement if it is merged or deleted
  list = createElement("div");
  errorText = createElement("p", { className: "error", role: "alert" });

  constructor(cohort, refreshState) {
    Object.assign(this, { cohort, refreshState });
    const isFirst = !cohort.phases.length;
    const hint = isFirst
      ? "In the order in which they usually happen. Each gets a key, and you can change them later."
      : "Typing over a name renames that phase in every operation. The + button inserts a forgotten one.";
    const useCholec80Phases = () => this.setRows(cohort.cholec80.map((name) => ({ name })));
    this.dialog = createElement(
      "dialog",
      { id: "phase-dialog", ariaLabel: "Phases", onclose: () => this.dialog.remove() },
      createElement("h2", {}, "Name the phases"),
      createElement("p", { className: "quiet" }, hint),
      this.list,
      isFirst ? createButton("Use Cholec80's seven phases of a cholecystectomy", useCholec80Phases, "plain") : "",
      this.errorText,
      createElement(
        "div",
        { className: "actions" },
        cohort.can_undo_phases
          ? createButton(
              "Undo the last change",
              ignoreDoubleClick(() => this.undoLastChange()),
              "plain",
            )
          : "",
        createButton("Cancel", () => this.dialog.close()),
        createButton("Save", () => this.savePhases(), "primary"),
      ),
    );
    document.body.append(this.dialog);
    this.dialog.showModal();
    this.setRows(cohort.phases);
  }

  setRows(phases) {
    this.rows = [...phases, {}].map((phase) => this.createRow(phase));
    this.list.replaceChildren(...this.rows.map((row) => row.node));
    this.renderRows();
    this.rows.at(-1).input.focus();
  }

  createRow({ id = null, name = "" }) {
    const input = createElement("input", { value: name, placeholder: id ? "" : "Add a phase" });
    const row = { id, input, key: createElement("kbd"), merge: createElement("select"), replacement: null };
    input.oninput = () => (row === this.rows.at(-1) ? this.insertRow(this.rows.length) : this.renderRows());
    input.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      if (row === this.rows.at(-1)) this.savePhases();
      else
        this.rows
          .slice(this.rows.indexOf(row) + 1)
          .find((other) => !other.replacement)
          .input.focus();
    };
    row.merge.onchange = () => this.replaceRow(row, row.merge.value || null);
    row.up = createIconButton("↑", "Move up", () => this.moveRow(row, -1));
    row.down = createIconButton("↓", "Move down", () => this.moveRow(row, 1));
    const insert = createIconButton("+", "Insert a phase above", () =>
      this.insertRow(this.rows.indexOf(row)).input.focus(),
    );
    row.remove = createIconButton(
      "",
      "",
      ignoreDoubleClick(() => this.replaceRow(row, row.replacement ? null : UNLABELLED)),
    );
    row.controls = createElement("span", { className: "controls" }, insert, row.up, row.down, row.merge, row.remove);
    row.node = createElement("div", { className: "name" }, row.key, input, row.controls);
    return row;
  }

  insertRow(index) {
    const row = this.createRow({});
    this.list.insertBefore(row.node, this.rows[index]?.node ?? null);
    this.rows.splice(index, 0, row);
    this.renderRows();
    return row;
  }

  // The neighbour's node is the one that moves, so that the pressed button keeps the focus.
  moveRow(row, direction) {
    const index = this.rows.indexOf(row);
    const neighbour = this.rows[index + direction];
    row.node[direction < 0 ? "after" : "before"](neighbour.node);
    [this.rows[index], this.rows[index + direction]] = [neighbour, row];
    this.renderRows();
  }

  replaceRow(row, replacement) {
    row.replacement = replacement;
    for (const other of this.rows) if (replacement && other.replacement === row.id) other.replacement = replacement;
    if (!row.id) this.rows.splice(this.rows.indexOf(row), 1)[0].node.remove();
    this.renderRows();
  }

  renderRows() {
    const keptRows = this.rows.filter((row) => !row.replacement);
    for (const [index, row] of this.rows.entries()) {
      const targets = keptRows.filter((other) => other.id && other !== row);
      const options = targets.map((other) => createElement("option", { value: other.id }, `Into ${other.input.value}`));
      const isMerged = targets.some((other) => other.id === row.replacement);
      row.merge.replaceChildren(createElement("option", { value: "" }, "Merge…"), ...options);
      Object.assign(row.merge, {
        value: isMerged ? row.replacement : "",
        disabled: !row.id,
        ariaLabel: `Merge phase ${index + 1}`,
      });
      Object.assign(row.input, { disabled: Boolean(row.replacement), ariaLabel: `Phase ${index + 1}` });
      const label = row.replacement ? "Keep" : "Delete";
      Object.assign(row.remove, { textContent: row.replacement ? "↺" : "×", ariaLabel: label, title: label });
      row.key.textContent = PHASE_KEYS[keptRows.indexOf(row)]?.toUpperCase() ?? "";
      row.up.disabled = index === 0;
      row.down.disabled = index >= this.rows.length - 2;
      row.controls.hidden = index === this.rows.length - 1;
    }
  }

  async runAndClose(action) {
    if (this.isBusy) return;
    this.isBusy = true;
    this.errorText.textContent = "";
    try {
      if (await action()) this.dialog.close();
    } catch (error) {
      this.errorText.textContent = error.message;
    }
    this.isBusy = false;
  }

  savePhases() {
    const keptRows = this.rows.filter((row) => !row.replacement && (row.id || row.input.value.trim()));
    const change = {
      base: this.cohort.phases.map(({ id, name }) => [id, name]),
      entries: keptRows.map((row) => [row.id, row.input.value]),
      replacements: Object.fromEntries(
        this.rows.filter((row) => row.replacement).map((row) => [row.id, row.replacement]),
      ),
    };
    return this.runAndClose(async () => {
      const lines = (await postJson("phases", { ...change, preview: true })).map(describeRelabelling);
      const content = createElement("ul", {}, ...lines.map((line) => createElement("li", {}, line)));
      if (lines.length && !(await showChoiceDialog("Change these labels?", content, "Change the labels"))) return false;
      await postJson("phases", change);
      await this.refreshState();
      const undo = ignoreDoubleClick(() => runCommand(() => undoPhaseChange(this.refreshState)));
      showNotice("phases", "");
      showNotice("phases", lines.join(" "), createButton("Undo this change", undo));
      return true;
    });
  }

  undoLastChange() {
    return this.runAndClose(async () => {
      const content = createElement(
        "p",
        {},
        "The list goes back to what it was, and so do the labels that the change altered.",
      );
      if (!(await showChoiceDialog("Undo the last change to the phases?", content, "Undo it"))) return false;
      await undoPhaseChange(this.refreshState);
      return true;
    });
  }
}

export const openPhaseDialog = (cohort, refreshState) =>
  document.querySelector("#phase-dialog") ?? new PhaseDialog(cohort, refreshState);
