// Shows an operation's frames on a canvas, on surgnb's time base: from its video chunks or, until they are ready, as stills.

import {
  buildApiUrl,
  clamp,
  getJson,
  postJson,
  repeatAction,
  sendRequest,
  showNotice,
  sleep,
  tryAction,
} from "./common.js";
import { TIME_TOLERANCE } from "./segments.js";

export const SPEEDS = [0.25, 1, 2, 4, 8, 16, 32, 64];
const MAX_NATIVE_SPEED = 4; // Above this speed we seek from frame to frame, which decodes far fewer.

const waitForAnimationFrame = () => new Promise(requestAnimationFrame);

export async function fetchFrame(name, video, time) {
  const response = await sendRequest(buildApiUrl(name, { video, time }));
  return response.status === 204 ? null : createImageBitmap(await response.blob());
}

function waitForEvent(media, name) {
  return new Promise((resolve, reject) => {
    media[`on${name}`] = resolve;
    media.onerror = reject;
    if (media.error && name === "seeked") reject(media.error); // an element that has failed fires no more events
  });
}

export class Player {
  time = 0; // always the start of a frame, once those are known
  renderedTime = null; // the time of the frame on the canvas
  speed = 1;
  playing = false;
  chunks = [];
  gaps = [];
  frames = null;
  showsVideo = false; // whether the canvas shows the video element and not a still frame
  unplayableChunks = new Set();
  usesProxy = false; // whether a decode error has made the server convert the whole recording
  media = Object.assign(document.createElement("video"), { muted: true, playsInline: true, preload: "auto" });

  constructor(video, duration, canvas, onchange) {
    Object.assign(this, { video, duration, canvas, onchange });
    const handleVideoFrame = (_, { mediaTime }) => {
      this.presentedTime = mediaTime;
      if (this.showsVideo) this.drawFrame(this.media, this.media.videoWidth, this.media.videoHeight);
      this.media.requestVideoFrameCallback(handleVideoFrame);
    };
    this.media.requestVideoFrameCallback(handleVideoFrame);
    canvas.before(this.media);
    repeatAction("pieces", 0.5, () => this.fetchChunks());
    tryAction("frames", async () => {
      this.frames = new Float64Array(await (await sendRequest(buildApiUrl("frames", { video }))).arrayBuffer());
      this.seek(this.time);
      this.gaps = await getJson("holes", { video });
      onchange();
    });
  }

  async fetchChunks() {
    if (this.chunks.length && this.chunks.every((chunk) => chunk.ready)) return;
    const { usesProxy } = this;
    const { chunks, error } = await getJson("pieces", { video: this.video, time: this.time });
    if (usesProxy !== this.usesProxy) return;
    this.chunks = chunks;
    showNotice("video", error);
    this.onchange();
    this.runRenderLoop();
  }

  // Return the index of the frame at `time`, by binary search.
  findFrameIndex(time) {
    let [low, high] = [0, this.frames.length - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (this.frames[middle] <= time + TIME_TOLERANCE) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  // Return the timestamp of the frame at `time`, offset by `steps` frames.
  snapToFrame(time, steps = 0) {
    if (!this.frames) return clamp(time, 0, this.duration - 0.01);
    return this.frames[clamp(this.findFrameIndex(time) + steps, 0, this.frames.length - 1)];
  }

  // As `snapToFrame(time + seconds)`, but at least one frame away.
  shiftTime(time, seconds) {
    const target = this.snapToFrame(time + seconds);
    return target === this.snapToFrame(time) ? this.snapToFrame(time, Math.sign(seconds)) : target;
  }

  seek(time) {
    this.time = this.snapToFrame(time);
    this.restartPlayback();
  }

  setPlaying(playing) {
    this.playing = playing;
    if (playing && this.time === this.snapToFrame(this.duration)) this.time = this.snapToFrame(0);
    this.restartPlayback();
  }

  restartPlayback() {
    this.origin = { time: this.time, at: performance.now() };
    this.media.pause();
    this.onchange();
    this.runRenderLoop();
  }

  // Return the index of the playable chunk that contains `time`, or -1.
  findChunkIndex(time) {
    const chunkIndex = this.chunks.findLastIndex((chunk) => chunk.start <= time + TIME_TOLERANCE);
    return this.chunks[chunkIndex]?.ready && !this.unplayableChunks.has(chunkIndex) ? chunkIndex : -1;
  }

  drawFrame(image, width, height) {
    if (!width) return;
    if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, { width, height });
    this.canvas.getContext("2d").drawImage(image, 0, 0);
  }

  // Stop using the chunk that failed to decode. The first time, switch to a proxy, which every browser can decode.
  async handleDecodeError(chunkIndex) {
    Object.assign(this, { loadedChunkIndex: null, showsVideo: false, renderedTime: null });
    this.unplayableChunks.add(chunkIndex);
    if (this.usesProxy || !(await tryAction("proxy", () => postJson("proxy", { video: this.video })))) return;
    Object.assign(this, { usesProxy: true, chunks: [], unplayableChunks: new Set() });
    await tryAction("pieces", () => this.fetchChunks());
  }

  async seekMedia(chunkIndex, time) {
    if (this.loadedChunkIndex !== chunkIndex) {
      Object.assign(this, { loadedChunkIndex: chunkIndex, presentedTime: Number.NaN });
      this.media.src = buildApiUrl("piece", { video: this.video, number: chunkIndex });
      await waitForEvent(this.media, "loadeddata");
    }
    // Seek slightly past the frame's start, so that rounding cannot select the previous frame.
    const seekOffset = Math.min((this.snapToFrame(time, 1) - time) / 2 || 0.005, 0.01);
    this.media.currentTime = time - this.chunks[chunkIndex].offset + seekOffset;
    await waitForEvent(this.media, "seeked");
    // A seek can complete before its frame is presented.
    const deadline = performance.now() + 250;
    const target = time - this.chunks[chunkIndex].offset;
    while (!(Math.abs(this.presentedTime - target) < 0.004) && performance.now() < deadline) await sleep(0.005);
    if (!this.media.videoWidth) throw new Error("The video element has no decoded frame.");
    this.showsVideo = true;
    this.drawFrame(this.media, this.media.videoWidth, this.media.videoHeight);
  }

  // Render the frame at `time` from a chunk or as a still, and return whether one was available.
  async renderFrame(time) {
    const chunkIndex = this.findChunkIndex(time);
    if (chunkIndex >= 0) {
      try {
        await this.seekMedia(chunkIndex, time);
        return true;
      } catch {
        await this.handleDecodeError(chunkIndex);
      }
    }
    let still;
    this.showsVideo = false;
    await tryAction("still", async () => {
      still = await fetchFrame("still", this.video, time);
    });
    if (still) this.drawFrame(still, still.width, still.height);
    else this.canvas.getContext("2d").reset(); // clear the stale frame
    return Boolean(still);
  }

  // Let the browser play the loaded chunk until it ends, or the user seeks or pauses.
  async playChunk(chunk) {
    const { media, origin } = this;
    media.playbackRate = this.speed;
    await media.play().catch(() => {});
    while (origin === this.origin && !media.paused && !media.error && media.currentTime + chunk.offset < chunk.end) {
      this.time = this.snapToFrame(media.currentTime + chunk.offset);
      this.onchange();
      await waitForAnimationFrame();
    }
    const ended = media.ended || media.currentTime + chunk.offset >= chunk.end;
    media.pause();
    this.renderedTime = null;
    if (media.error) return this.handleDecodeError(this.loadedChunkIndex);
    if (origin !== this.origin) return;
    if (!ended)
      this.playing = false; // the browser has paused it, as in a hidden tab
    else if (chunk.end >= this.duration - TIME_TOLERANCE) this.playing = false;
    this.seek(ended ? chunk.end : this.time);
  }

  // Keep the canvas at `this.time` until playback is paused and the current frame is rendered.
  async runRenderLoop() {
    if (this.running || !this.chunks.length) return;
    this.running = true;
    while (this.playing || this.renderedTime !== this.time) {
      const { time } = this;
      if (this.renderedTime !== time) {
        const isRendered = await this.renderFrame(time);
        this.renderedTime = isRendered ? time : null;
        this.onchange();
        if (!isRendered) await sleep(0.3);
        if (!isRendered) this.origin = { time: this.time, at: performance.now() };
      } else if (
        this.speed <= MAX_NATIVE_SPEED &&
        this.loadedChunkIndex === this.findChunkIndex(time) &&
        this.frames?.length > 2 * this.duration
      ) {
        await this.seekMedia(this.loadedChunkIndex, time).then(
          () => this.playing && time === this.time && this.playChunk(this.chunks[this.loadedChunkIndex]),
          () => this.handleDecodeError(this.loadedChunkIndex),
        );
      } else {
        await waitForAnimationFrame();
        const targetTime = this.origin.time + (this.speed * (performance.now() - this.origin.at)) / 1000;
        if (this.playing) this.time = this.snapToFrame(targetTime);
        if (targetTime >= this.duration) this.setPlaying(false);
      }
    }
    this.running = false;
  }
}
