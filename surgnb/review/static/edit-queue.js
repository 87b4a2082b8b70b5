// Edits are queued in localStorage until the server has applied them. Any tab may send any edit, in order:
// the server applies each id once.

import { postJson, showExportError, showNotice, sleep } from "./common.js";

// Errors that no retry can fix.
const PERMANENT_CODES = ["unknown_video", "replaced_recording", "invalid_segments", "malformed_request"];

export class EditQueue {
  pendingIds = new Set(); // of this tab's edits that are not applied yet
  unstoredEdits = new Map(); // by id: the edits that the browser's storage rejected
  lastTimestamp = 0;
  sending = null;

  constructor(prefix, onchange = () => {}) {
    Object.assign(this, { prefix, onchange });
    addEventListener("beforeunload", (event) => this.pendingIds.size && event.preventDefault());
  }

  enqueueEdit(edit) {
    this.lastTimestamp = Math.max(Date.now(), this.lastTimestamp + 1);
    const id = `${this.prefix}:${this.lastTimestamp}:${crypto.randomUUID()}`;
    try {
      localStorage.setItem(id, JSON.stringify(edit));
    } catch {
      this.unstoredEdits.set(id, edit);
    }
    this.pendingIds.add(id);
    this.flushEdits();
  }

  listEdits() {
    const ids = Object.keys(localStorage).filter((id) => id.startsWith(this.prefix));
    const stored = ids.map((id) => [id, JSON.parse(localStorage.getItem(id))]).filter(([, edit]) => edit);
    return [...stored, ...this.unstoredEdits].sort(([left], [right]) => (left < right ? -1 : 1));
  }

  // Resolves when every edit that this tab has made is applied.
  async waitUntilSaved() {
    while (this.pendingIds.size) await Promise.race([this.flushEdits(), sleep(0.2)]);
  }

  flushEdits() {
    this.sending ??= this.sendUntilEmpty().finally(() => {
      this.sending = null;
    });
    return this.sending;
  }

  async sendUntilEmpty() {
    for (;;) {
      const edits = this.listEdits();
      const appliedIds = this.pendingIds.difference(new Set(edits.map(([id]) => id)));
      this.pendingIds = this.pendingIds.difference(appliedIds);
      if (appliedIds.size) this.onchange();
      if (!edits.length) return showNotice("save", "");
      const error = await this.sendEdits(edits);
      showNotice("save", error && `Not saved yet: this browser keeps your edits until they are. ${error.message}`);
      if (error) await sleep(1);
    }
  }

  // Returns the last temporary error. It delays only the later edits of the same operation.
  async sendEdits(edits) {
    const blockedVideos = new Set();
    let lastError;
    for (const [id, edit] of edits) {
      if (blockedVideos.has(edit.video)) continue;
      try {
        showExportError((await postJson("edit", { ...edit, id })).export_error);
      } catch (error) {
        if (!PERMANENT_CODES.includes(error.code)) {
          blockedVideos.add(edit.video);
          lastError = error;
          continue;
        }
        showNotice("rejected", `An edit to ${edit.video} was not saved. ${error.message}`);
      }
      localStorage.removeItem(id);
      this.unstoredEdits.delete(id);
    }
    return lastError;
  }
}
