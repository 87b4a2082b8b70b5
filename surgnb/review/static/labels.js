// One operation's labels, with undo and redo. Each change is sent as a separate edit.

import { isEqual } from "./common.js";
import { EditQueue } from "./edit-queue.js";
import { fillGaps, filterLabelled } from "./segments.js";

export class Labels {
  undoStack = [];
  redoStack = [];
  wasChangedElsewhere = false;
  changeCount = 0; // counts edits and saves, to detect stale responses

  constructor(cohort, operation, duration, onchange) {
    Object.assign(this, { video: operation.video, revision: operation.revision, duration, onchange });
    this.segments = fillGaps(operation.segments, duration);
    this.editQueue = new EditQueue(cohort.key, () => {
      this.changeCount += 1;
      onchange();
    });
  }

  get isSaving() {
    return this.editQueue.pendingIds.size > 0;
  }

  // Replace the labels with the server's `segments`. This clears the undo stack, since an undo would erase the other edit.
  applyServerSegments(segments) {
    if (isEqual(fillGaps(segments, this.duration), this.segments)) return false;
    Object.assign(this, {
      segments: fillGaps(segments, this.duration),
      undoStack: [],
      redoStack: [],
      wasChangedElsewhere: true,
    });
    this.onchange();
    return true;
  }

  applyEdit(segments) {
    if (isEqual(segments, this.segments)) return;
    this.undoStack.push(this.segments);
    this.redoStack = [];
    this.setSegments(segments);
  }

  // Return whether there was an edit to undo.
  undo(from = this.undoStack, to = this.redoStack) {
    if (!from.length) return false;
    to.push(this.segments);
    this.setSegments(from.pop());
    return true;
  }

  redo() {
    return this.undo(this.redoStack, this.undoStack);
  }

  setSegments(segments) {
    const { video, revision } = this;
    this.editQueue.enqueueEdit({
      video,
      revision,
      base: filterLabelled(this.segments),
      segments: filterLabelled(segments),
    });
    this.segments = segments;
    this.changeCount += 1;
    this.onchange();
  }
}
