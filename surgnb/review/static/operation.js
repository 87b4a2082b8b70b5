// The screen on which one operation is labelled.

import {
  buildPageUrl,
  clamp,
  createButton,
  createDetachedPrompt,
  createElement,
  createStatusBadge,
  createSwatch,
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
  tryAction,
} from "./common.js";
import { showHistory } from "./history.js";
import { Labels } from "./labels.js";
import { openPhaseDialog, PHASE_KEYS } from "./phase-dialog.js";
import { Player, SPEEDS } from "./player.js";
import * as edits from "./segments.js";
import { Timeline } from "./timeline.js";

const video = new URLSearchParams(location.search).get("video");
const pageState = {}; // cohort, operation, phases, labels, player, timeline
const MIN_REVIEWED_FRACTION = 0.9; // marking an operation with less of its time labelled needs confirmation
let toastTimer;

function showToast(text) {
  getElement("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getElement("toast").replaceChildren(), 2500);
}

function listPhaseKeys() {
  const { phases, out_of_body } = pageState.cohort;
  return [...phases.map(({ id }, index) => [id, PHASE_KEYS[index] ?? ""]), [out_of_body, "o"], [edits.UNLABELLED, "u"]];
}

const getPhaseName = (phase) =>
  phase === edits.UNLABELLED ? "Unlabelled" : (pageState.phases.get(phase)?.name ?? phase);
const getColour = (phase) => pageState.phases.get(phase)?.colour ?? "#d9dee5";

function drawPhases(current) {
  const state = [pageState.cohort.phases, pageState.labels.segments, current];
  if (isEqual(state, pageState.renderedState)) return;
  if (!isEqual(state[0], pageState.renderedState?.[0])) {
    const buttons = listPhaseKeys().map(([name, key]) =>
      createElement(
        "button",
        {
          type: "button",
          className: "phase",
          name,
          onclick: ignoreDoubleClick((event) => assignPhase(name, event.shiftKey)),
        },
        createElement("kbd", {}, key.toUpperCase()),
        createSwatch(getColour(name)),
        getPhaseName(name),
        createElement("span", { className: "quiet" }),
      ),
    );
    getElement("phases").replaceChildren(...buttons);
  }
  pageState.renderedState = state;
  for (const node of getElement("phases").children) {
    const phaseSegments = pageState.labels.segments.filter(([phase]) => phase === node.name);
    node.lastChild.textContent = phaseSegments.length ? formatTime(edits.sumSeconds(phaseSegments)) : "";
    node.setAttribute("aria-current", node.name === current);
  }
}

function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

function renderPage() {
  const { player, labels, timeline, operation, cohort } = pageState;
  if (!timeline) return;
  const [current] = labels.segments[edits.findSegmentIndex(labels.segments, player.time)];
  const reviewed = edits.isReviewed(labels.segments);
  const isUneditedProposal =
    operation.status === "proposed" && isEqual(operation.segments, edits.filterLabelled(labels.segments));
  const unreviewedStatus = isUneditedProposal
    ? "proposed"
    : edits.filterLabelled(labels.segments).length
      ? "started"
      : "unlabelled";
  const ready = player.chunks.filter((chunk) => chunk.ready).length;
  getElement("status").replaceChildren(createStatusBadge(reviewed ? "reviewed" : unreviewedStatus));
  setText("saved", labels.isSaving ? "Saving…" : "Saved");
  setText("review", reviewed ? "Unmark" : "Mark reviewed");
  setText("play", player.playing ? "Pause" : "Play");
  setText("current", getPhaseName(current));
  setText("job", cohort.job.running ? `${cohort.job.stage}…` : "");
  setText(
    "waiting",
    player.unplayableChunks.size
      ? "This browser cannot play this video, so it shows single frames"
      : `Preparing the video: ${ready} of ${player.chunks.length || "…"}`,
  );
  getElement("waiting").hidden = player.findChunkIndex(player.time) >= 0;
  getElement("current").style.borderColor = getColour(current);
  getElement("picture").ariaBusy = String(!player.frames || (!player.playing && player.renderedTime !== player.time));
  getElement("speed").value = player.speed;
  if (document.activeElement !== getElement("time")) getElement("time").value = formatTime(player.time, 2);
  const disabledActions = {
    undo: !labels.undoStack.length,
    redo: !labels.redoStack.length,
    seekToUncertainInterval: !operation.uncertain_intervals.length,
    startTraining: !reviewed || cohort.job.running,
  };
  for (const node of document.querySelectorAll("[data-do]")) node.disabled = disabledActions[node.dataset.do] ?? false;
  document.querySelector("[data-do=toggleReviewed]").classList.toggle("primary", !reviewed);
  document.querySelector("[data-do=startTraining]").classList.toggle("primary", reviewed);
  drawPhases(current);
  timeline.drawTimeline();
}

// Boundaries lie on frames, so no edit is made before their times are known.
function editSegments(change) {
  if (pageState.player.frames) pageState.labels.applyEdit(change(pageState.labels.segments, pageState.player.time));
  else showToast("The recording is still being opened.");
}

function assignPhase(phase, isWholeSegment) {
  editSegments((segments, time) => {
    const [current, start, end] = segments[edits.findSegmentIndex(segments, time)];
    if (!isWholeSegment && phase === current && phase === pageState.cohort.out_of_body) {
      showToast(`${getPhaseName(phase)} until ${formatTime(time, 2)}`);
      return edits.endSegment(segments, time, pageState.labels.undoStack);
    }
    showToast(`${getPhaseName(phase)} from ${formatTime(isWholeSegment ? start : time, 2)}`);
    return isWholeSegment
      ? edits.setPhaseInterval(segments, phase, start, end)
      : edits.startPhase(segments, phase, time);
  });
}

function moveBoundary(getTargetTime) {
  editSegments((segments, time) => {
    const index = edits.findNearestBoundary(segments, time);
    if (!index) return segments;
    const to = getTargetTime(segments[index][1]);
    if (to <= segments[index - 1][1] + edits.TIME_TOLERANCE || to >= segments[index][2] - edits.TIME_TOLERANCE)
      return segments;
    pauseAndSeek(to);
    return edits.moveSegmentStart(segments, index, to);
  });
}

function pauseAndSeek(time) {
  pageState.player.playing = false;
  pageState.player.seek(time);
}

// Seek to the first of `times` in `direction` from the playhead.
function seekToNearest(times, direction) {
  const { player } = pageState;
  const candidateTimes = times.filter(
    (time) => direction * (player.snapToFrame(time) - player.time) > edits.TIME_TOLERANCE,
  );
  if (candidateTimes.length) pauseAndSeek(candidateTimes.at(direction > 0 ? 0 : -1));
  return candidateTimes.length > 0;
}

function changeSpeed(steps) {
  const { player } = pageState;
  if (player.playing || steps < 0)
    player.speed = SPEEDS[clamp(SPEEDS.indexOf(player.speed) + steps, 0, SPEEDS.length - 1)];
  player.setPlaying(player.playing || steps > 0);
}

async function runAfterSaving(action) {
  await pageState.labels.editQueue.waitUntilSaved();
  await runCommand(action);
}

async function toggleReviewed() {
  const { labels } = pageState;
  const { segments } = labels;
  const fraction = edits.sumSeconds(edits.filterLabelled(segments)) / labels.duration;
  const isMarking = !edits.isReviewed(segments);
  if (!fraction) return showToast("Label it first: press a phase's key where it starts.");
  if (isMarking && fraction < MIN_REVIEWED_FRACTION) {
    const text = `Only ${Math.round(100 * fraction)}% of this operation is labelled. The rest is left out of training and reports.`;
    if (!(await showChoiceDialog("Mark it as reviewed?", createElement("p", {}, text), "Mark reviewed anyway"))) return;
    if (segments !== labels.segments) return showToast("The labels have changed. Look at them again.");
  }
  labels.applyEdit(edits.setReviewed(segments, isMarking));
  if (isMarking) showToast("Reviewed. T trains on it, and N opens the next.");
}

async function openNextOperation() {
  const next = await getJson("next_operation", { video });
  location.assign(next ? buildPageUrl(next.video) : "./");
}

function explainEmptyUndoStack() {
  const cause = pageState.labels.wasChangedElsewhere
    ? "The labels were changed elsewhere."
    : "There is nothing to undo.";
  showToast(`${cause} Press H for earlier versions.`);
}

const getSegmentStarts = () => pageState.labels.segments.map((segment) => segment[1]);
const skipSeconds = (seconds) => pageState.player.seek(pageState.player.shiftTime(pageState.player.time, seconds));

const actions = {
  togglePlayback: () => pageState.player.setPlaying(!pageState.player.playing),
  decreaseSpeed: () => changeSpeed(-1),
  increaseSpeed: () => changeSpeed(1),
  skipBackward: (event) => skipSeconds(event.shiftKey ? -10 : -1),
  skipForward: (event) => skipSeconds(event.shiftKey ? 10 : 1),
  showPreviousFrame: () => pauseAndSeek(pageState.player.snapToFrame(pageState.player.time, -1)),
  showNextFrame: () => pauseAndSeek(pageState.player.snapToFrame(pageState.player.time, 1)),
  seekToStart: () => pauseAndSeek(0),
  seekToEnd: () => pauseAndSeek(pageState.player.duration),
  focusTimeInput: () => getElement("time").select(),
  seekToPreviousBoundary: () => seekToNearest(getSegmentStarts(), -1),
  seekToNextBoundary: () => seekToNearest(getSegmentStarts(), 1),
  seekToUncertainInterval: () =>
    seekToNearest(
      pageState.operation.uncertain_intervals.map(([start]) => start),
      1,
    ) || showToast("There is no doubtful interval after this frame."),
  moveBoundaryToPlayhead: () => moveBoundary(() => pageState.player.time),
  moveBoundaryFrameEarlier: () => moveBoundary((time) => pageState.player.snapToFrame(time, -1)),
  moveBoundaryFrameLater: () => moveBoundary((time) => pageState.player.snapToFrame(time, 1)),
  moveBoundarySecondEarlier: () => moveBoundary((time) => pageState.player.shiftTime(time, -1)),
  moveBoundarySecondLater: () => moveBoundary((time) => pageState.player.shiftTime(time, 1)),
  removeSegment: () =>
    editSegments((segments, time) => edits.removeSegment(segments, edits.findSegmentIndex(segments, time))),
  zoomIn: () => pageState.timeline.zoomView(2),
  zoomOut: () => pageState.timeline.zoomView(0.5),
  undo: () => pageState.labels.undo() || explainEmptyUndoStack(),
  redo: () => pageState.labels.redo(),
  toggleReviewed,
  startTraining: () => runAfterSaving(() => postJson("job", { kind: "quick" }).then(refreshState)),
  openNextOperation: () => runAfterSaving(openNextOperation),
  openList: () => runAfterSaving(() => location.assign("./")),
  showHistory: () => runAfterSaving(() => showHistory(pageState)),
  editPhases: () => runAfterSaving(() => openPhaseDialog(pageState.cohort, refreshState)),
  showHelp: () => getElement("help").showModal(),
};

// Neither a held key nor a double click repeats these.
const SINGLE_ACTIONS = [
  "toggleReviewed",
  "removeSegment",
  "startTraining",
  "openNextOperation",
  "showHistory",
  "editPhases",
];

const KEYS = {
  " ": "togglePlayback",
  k: "togglePlayback",
  j: "decreaseSpeed",
  l: "increaseSpeed",
  arrowleft: "skipBackward",
  arrowright: "skipForward",
  ",": "showPreviousFrame",
  ".": "showNextFrame",
  home: "seekToStart",
  end: "seekToEnd",
  g: "focusTimeInput",
  arrowup: "seekToPreviousBoundary",
  arrowdown: "seekToNextBoundary",
  d: "seekToUncertainInterval",
  b: "moveBoundaryToPlayhead",
  "<": "moveBoundaryFrameEarlier",
  ">": "moveBoundaryFrameLater",
  "[": "moveBoundarySecondEarlier",
  "]": "moveBoundarySecondLater",
  delete: "removeSegment",
  backspace: "removeSegment",
  "+": "zoomIn",
  "=": "zoomIn",
  "-": "zoomOut",
  r: "toggleReviewed",
  t: "startTraining",
  n: "openNextOperation",
  escape: "openList",
  h: "showHistory",
  "?": "showHelp",
};

function handleKeyDown(event) {
  if (isTyping(event)) return;
  // The digit row selects a phase regardless of the keyboard layout.
  const hasAltModifier = event.altKey || event.getModifierState("AltGraph");
  const key = (!hasAltModifier && /^Digit(\d)$/.exec(event.code)?.[1]) || event.key.toLowerCase();
  const phase = listPhaseKeys().find((choice) => choice[1] === key)?.[0];
  const command = (event.ctrlKey || event.metaKey) && !event.altKey;
  const name = command ? { z: event.shiftKey ? "redo" : "undo", y: "redo" }[key] : KEYS[key];
  if (event.altKey && key.length > 1) return; // the browser's own back and forward
  if (key === " " && event.target.matches("button")) return;
  if (!(phase && !command) && !name) return;
  event.preventDefault();
  if (event.repeat && (!name || name === "togglePlayback" || SINGLE_ACTIONS.includes(name))) return;
  pageState.timeline.runAfterDrag(() => (name ? actions[name](event) : assignPhase(phase, event.shiftKey)));
}

function handleTimeInput(event) {
  if (!["Enter", "Escape"].includes(event.key)) return;
  event.stopPropagation();
  const parts = event.target.value.trim().replace(",", ".").split(":");
  const time = parts.reduce((sum, part) => 60 * sum + Number(part), 0);
  const changed = event.target.value !== formatTime(pageState.player.time, 2);
  event.target.blur();
  if (event.key === "Enter" && changed && time >= 0) pauseAndSeek(time);
  renderPage();
}

function applyCohortState(cohort) {
  const [operation] = cohort.operations;
  if (!operation) throw new Error(`There is no operation named ${video}.`);
  Object.assign(pageState, { cohort, operation, phases: indexPhases(cohort) });
  showCohortNotices(cohort, refreshState);
  showNotice("warnings", operation.error || operation.warnings.join(" "));
  showNotice("detached", ...(operation.has_detached_labels ? createDetachedPrompt(video, refreshState) : [""]));
}

async function refreshState() {
  const { labels, timeline } = pageState;
  const { changeCount } = labels;
  const wasProposed = pageState.operation.status === "proposed";
  applyCohortState(await getJson("cohort", { video }));
  const { revision, duration, segments, status } = pageState.operation;
  labels.editQueue.flushEdits();
  if (revision !== labels.revision && !labels.isSaving) return location.reload();
  const reload = createButton("Reload", () => runAfterSaving(() => location.reload()));
  showNotice("length", duration && duration !== labels.duration ? "The recording's length has changed." : "", reload);
  if (
    !labels.isSaving &&
    !timeline.drag &&
    changeCount === labels.changeCount &&
    labels.applyServerSegments(segments)
  ) {
    showToast(status === "proposed" ? "The model has proposed phases." : "The labels were changed elsewhere.");
    showNotice(
      "proposal",
      wasProposed && status === "proposed" ? "The proposal has changed. The earlier one is in History." : "",
    );
  }
  renderPage();
}

async function openOperation() {
  document.title = `${video} · surgnb review`;
  setText("name", video);
  const duration = await getJson("length", { video });
  applyCohortState(await getJson("cohort", { video }));
  setText("length", `/ ${formatTime(duration)}`);
  pageState.labels = new Labels(pageState.cohort, pageState.operation, duration, renderPage);
  pageState.player = new Player(video, duration, getElement("picture"), renderPage);
  pageState.timeline = new Timeline(pageState, duration);
  getElement("speed").append(...SPEEDS.map((value) => createElement("option", { value }, `${value}×`)));
  getElement("speed").onchange = (event) => {
    pageState.player.speed = Number(event.target.value);
    pageState.player.restartPlayback();
    event.target.blur();
  };
  getElement("time").onkeydown = handleTimeInput;
  for (const node of document.querySelectorAll("[data-do]")) {
    const action = actions[node.dataset.do];
    node.onclick = SINGLE_ACTIONS.includes(node.dataset.do) ? ignoreDoubleClick(action) : action;
  }
  // A clicked button loses focus, so that Space plays and does not press it again.
  addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
  addEventListener("keydown", handleKeyDown);
  renderPage();
  if (!pageState.cohort.phases.length) actions.editPhases();
  repeatAction("server", 1, refreshState);
}

tryAction("open", openOperation);
