// The zoomable timeline: ruler, film strip, phase bar with draggable boundaries, and an overview of the whole operation.

import { clamp, createElement, createPhaseBar, createSpan, formatTime, getElement, isEqual } from "./common.js";
import { fetchFrame } from "./player.js";
import { filterLabelled, findNearestBoundary, moveSegmentStart } from "./segments.js";

const TICK_INTERVALS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200];
const MIN_THUMBNAIL_WIDTH = 90; // pixels

// Return a text colour that contrasts with the background `colour`.
function getTextColour(colour = "#ffffff") {
  const [red, green, blue] = [1, 3, 5].map((offset) => Number.parseInt(colour.slice(offset, offset + 2), 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue > 135 ? "#10151c" : "white";
}

function addDragHandler(node, startDrag) {
  node.onpointerdown = (event) => {
    if (event.button) return;
    const { handleMove, handleEnd } = startDrag(event);
    node.setPointerCapture(event.pointerId);
    node.onpointermove = handleMove;
    node.onlostpointercapture = () => {
      node.onpointermove = null;
      handleEnd?.();
    };
  };
}

export class Timeline {
  thumbnails = new Map(); // by time
  // During a drag: the segments as they would be if the boundary were dropped now, and the actions to run afterwards.
  drag = null;

  // `pageState` contains the player, the labels, the phases and the operation.
  constructor(pageState, duration) {
    Object.assign(this, { pageState, duration, from: 0, to: duration, track: getElement("track") });
    addDragHandler(this.track, (event) => this.startDrag(event));
    addDragHandler(getElement("overview"), (event) => {
      const handleMove = (moveEvent) => pageState.player.seek(this.getPointerFraction(moveEvent) * duration);
      handleMove(event);
      return { handleMove };
    });
    this.track.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
    new ResizeObserver(() => this.drawTimeline()).observe(this.track);
  }

  getPointerFraction(event) {
    const box = this.track.getBoundingClientRect();
    return clamp((event.clientX - box.left) / box.width, 0, 1);
  }

  getPointerTime(event) {
    return this.from + this.getPointerFraction(event) * (this.to - this.from);
  }

  toLeftOffset(time) {
    return `${(100 * (time - this.from)) / (this.to - this.from)}%`;
  }

  // A drag replaces the labels when it ends, so a key that is pressed during one takes effect after it.
  runAfterDrag(action) {
    if (this.drag) this.drag.actions.push(action);
    else action();
  }

  // Return the indices of the segments whose starts are nearest to the pointer, within two pixels of one another.
  findBoundaries(event) {
    const tolerance = (2 * (this.to - this.from)) / this.track.clientWidth;
    const time = this.getPointerTime(event);
    const distances = this.pageState.labels.segments.map(([, start], index) =>
      index ? Math.abs(start - time) : Infinity,
    );
    const limit = Math.min(...distances) + tolerance;
    return [...distances.keys()].filter((index) => distances[index] <= limit);
  }

  startDrag(event) {
    const { player, labels } = this.pageState;
    if (!event.target.matches(".boundary") || !player.frames) {
      const handleMove = (moveEvent) => player.seek(this.getPointerTime(moveEvent));
      handleMove(event);
      return { handleMove };
    }
    const { segments } = labels;
    const candidates = this.findBoundaries(event);
    const startTime = this.getPointerTime(event);
    const drag = { segments, actions: [] };
    let index;
    this.drag = drag;
    player.setPlaying(false);
    player.seek(segments[candidates[0]][1]);
    const handleMove = (moveEvent) => {
      if (!index && Math.abs(moveEvent.clientX - event.clientX) < 3) return;
      index ??= candidates.at(moveEvent.clientX < event.clientX ? 0 : -1); // of overlapping handles, the one that can move in this direction
      const time = clamp(
        this.getPointerTime(moveEvent) + segments[index][1] - startTime,
        player.snapToFrame(segments[index - 1][1], 1),
        player.snapToFrame(segments[index][2] - 1e-3),
      );
      drag.segments = moveSegmentStart(segments, index, player.snapToFrame(time));
      player.seek(time);
    };
    const handleEnd = () => {
      this.drag = null;
      if (drag.segments !== segments) labels.applyEdit(drag.segments);
      for (const action of drag.actions) action();
    };
    return { handleMove, handleEnd };
  }

  handleWheel(event) {
    event.preventDefault();
    const length = this.to - this.from;
    const horizontalDelta = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
    if (event.shiftKey || Math.abs(horizontalDelta) > Math.abs(event.deltaY))
      this.setView(this.from + (length * horizontalDelta) / this.track.clientWidth, length);
    else this.zoomView(2 ** clamp(-event.deltaY / 200, -1, 1), this.getPointerTime(event));
  }

  setView(from, length) {
    this.from = clamp(from, 0, this.duration - length);
    this.to = this.from + length;
    this.drawTimeline();
  }

  zoomView(factor, centerTime = this.pageState.player.time) {
    const length = clamp((this.to - this.from) / factor, Math.min(2, this.duration), this.duration);
    this.setView(centerTime - ((centerTime - this.from) * length) / (this.to - this.from), length);
  }

  drawTimeline() {
    const { player, labels, phases, operation } = this.pageState;
    const length = this.to - this.from;
    if (player.time !== this.time) {
      this.time = player.time;
      if (!this.drag && (this.time < this.from - 1 || this.time > this.to))
        return this.setView(this.time - length / 4, length);
    }
    const segments = this.drag?.segments ?? labels.segments;
    const nearest = findNearestBoundary(segments, player.time);
    const unready = player.chunks.filter((chunk) => !chunk.ready).map((chunk) => [chunk.start, chunk.end]);
    const view = [this.from, this.to, this.track.clientWidth];
    const state = [view, segments, nearest, [...phases], operation.uncertain_intervals, player.gaps, unready];
    getElement("playhead").style.left = this.toLeftOffset(player.time);
    if (!isEqual(view, this.renderedState?.[0])) {
      this.drawRuler();
      this.drawStrip();
    }
    if (isEqual(state, this.renderedState)) return;
    this.renderedState = state;
    this.drawPhaseBar(segments, nearest);
    getElement("marks").replaceChildren(
      ...this.createSpans(unready, "unready", "The video is being prepared"),
      ...this.createSpans(operation.uncertain_intervals, "", "The model is unsure here"),
      ...this.createSpans(player.gaps, "hole", "Frames are missing or damaged here"),
    );
    getElement("whole").replaceChildren(createPhaseBar(filterLabelled(segments), this.duration, phases));
    Object.assign(getElement("window").style, {
      left: `${(100 * this.from) / this.duration}%`,
      width: `${(100 * length) / this.duration}%`,
    });
  }

  createSpans(intervals, className, title) {
    const visible = intervals.filter(([start, end]) => end > this.from && start < this.to);
    return visible.map(([start, end]) => createSpan(start, end, this.from, this.to, { className, title }));
  }

  drawPhaseBar(segments, nearest) {
    const nodes = filterLabelled(segments).flatMap(([phase, start, end]) => {
      const { name = phase, colour } = this.pageState.phases.get(phase) ?? {};
      return this.createSpans([[start, end]], "", `${name}, ${formatTime(start)} to ${formatTime(end)}`).map((node) => {
        Object.assign(node.style, { background: colour, color: getTextColour(colour) });
        return Object.assign(node, { textContent: name });
      });
    });
    for (const [index, [, start]] of segments.entries()) {
      const className = index === nearest ? "boundary nearest" : "boundary";
      if (index)
        nodes.push(
          createElement("div", { className, title: formatTime(start, 2), style: { left: this.toLeftOffset(start) } }),
        );
    }
    getElement("ribbon").replaceChildren(...nodes);
  }

  drawRuler() {
    const step =
      TICK_INTERVALS.find((interval) => (interval * this.track.clientWidth) / (this.to - this.from) >= 80) ??
      this.duration;
    const ticks = [];
    for (let time = Math.ceil(this.from / step) * step; time < this.to; time += step) {
      ticks.push(createElement("span", { style: { left: this.toLeftOffset(time) } }, formatTime(time)));
    }
    getElement("ruler").replaceChildren(...ticks);
  }

  // Each thumbnail shows the start of its slot. Slots are a power of two long, so a zoom reuses half of them.
  drawStrip() {
    const canvas = getElement("strip");
    Object.assign(canvas, { width: canvas.clientWidth, height: canvas.clientHeight });
    const scale = canvas.width / (this.to - this.from);
    const step = 2 ** Math.round(Math.log2(MIN_THUMBNAIL_WIDTH / scale));
    const context = canvas.getContext("2d");
    const missing = [];
    for (let time = Math.floor(this.from / step) * step; time < this.to; time += step) {
      const image = this.thumbnails.get(time);
      if (image) context.drawImage(image, (time - this.from) * scale, 0, step * scale - 1, canvas.height);
      if (!this.thumbnails.has(time)) missing.push(time);
    }
    if (missing.length && !this.fetching) this.fetchThumbnail(missing[0]);
    canvas.ariaBusy = String(missing.length > 0);
  }

  async fetchThumbnail(time) {
    this.fetching = true;
    this.thumbnails.set(time, await fetchFrame("thumbnail", this.pageState.player.video, time).catch(() => null));
    this.fetching = false;
    this.drawStrip();
  }
}
