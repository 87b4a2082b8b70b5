// The player of every page. Times are seconds from the operation's first frame, and timestamps are a file's own.
const DURATION_TOLERANCE = 2;
const FRAME_TOLERANCE = 0.001; // added to a seek, or rounding could select the previous frame

const loadScript = (url) =>
  new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: url, onload: resolve, onerror: resolve });
    document.head.append(script);
  });

/** Return the candidate URLs of each file under `key` in the paths file, which is outside every enclosing output directory. */
async function findUrls({ key, depth }) {
  const directories = location.pathname.split("/").slice(0, -1 - depth);
  for (let count = 1; count < directories.length; count++) {
    const base = new URL("../".repeat(Number(depth) + count), location.href);
    globalThis.surgnbPaths = undefined;
    await loadScript(new URL(`./${directories.slice(-count).join(".")}.paths.js`, base));
    const files = globalThis.surgnbPaths?.links?.[key];
    if (files) return files.map((urls) => urls.map((url) => new URL(url, base).href));
  }
  return [];
}

const formatTime = (time) => new Date(1000 * time).toISOString().slice(11, 19).replace(/^0/, "");

/** Plays the parts of one operation as one recording. */
class Player {
  constructor(video, urls) {
    this.video = video;
    this.parts = JSON.parse(video.dataset.parts).map((part, index) => ({ ...part, urls: urls[index] ?? [] }));
    this.notice = document.getElementById("unplayable");
    this.pendingTimestamp = null; // beyond the duration that the browser knows so far
    this.notice.querySelector("input").addEventListener("change", ({ target: { files } }) => {
      if (!files.length) return;
      this.part.urls = [URL.createObjectURL(files[0])];
      this.load(this.part);
    });
    video.addEventListener("loadedmetadata", () => this.checkFile());
    video.addEventListener("error", () => this.handleError());
    video.addEventListener("ended", () => {
      const next = this.parts[this.parts.indexOf(this.part) + 1];
      if (next) this.seek(next.offset, true);
    });
    for (const name of ["durationchange", "seeked"]) video.addEventListener(name, () => this.resumeSeek());
    this.load(this.parts[0]);
  }

  get time() {
    return this.part.offset + this.video.currentTime - this.part.firstTimestamp;
  }

  /** Show the notice whose id is `errorId` in place of the video, or the video if it is null. */
  showError(errorId) {
    this.video.hidden = Boolean(errorId);
    this.notice.hidden = !errorId;
    document.body.classList.toggle("playable", !errorId);
    for (const message of this.notice.querySelectorAll("span")) message.hidden = message.id !== errorId;
    this.notice.querySelector("b").textContent = this.part.name;
    if (errorId) this.video.pause();
  }

  load(part) {
    this.part = part;
    this.pendingTimestamp = null;
    this.showError(part.urls.length ? null : "unlinked");
    if (part.urls.length) this.video.src = part.urls[0] + (part.firstTimestamp ? `#t=${part.firstTimestamp}` : "");
  }

  checkFile() {
    const { duration, videoWidth } = this.video;
    const { minDuration, maxDuration } = this.part;
    const isPlausible = minDuration - DURATION_TOLERANCE < duration && duration < maxDuration + DURATION_TOLERANCE;
    this.showError(!videoWidth ? "unreadable" : isPlausible || duration === Infinity ? null : "other-length");
    if (!this.video.hidden) this.onLoad?.();
  }

  handleError() {
    if (this.video.videoWidth && this.video.error.code === MediaError.MEDIA_ERR_DECODE)
      return this.showError("undecodable");
    if (this.part.urls.length < 2) return this.showError(this.part.isDicom ? "dicom" : "unreadable");
    this.part.urls.shift();
    this.load(this.part);
  }

  seek(time, play = !this.video.paused) {
    const part = this.parts.findLast(({ offset }) => offset <= time + FRAME_TOLERANCE) ?? this.parts[0];
    const isLoaded = part === this.part && !this.onLoad && this.video.readyState;
    this.onLoad = () => {
      this.onLoad = null;
      this.setTimestamp(part.firstTimestamp + time - part.offset + FRAME_TOLERANCE);
      if (play) this.video.play();
    };
    if (isLoaded) this.onLoad();
    else this.load(part);
  }

  setTimestamp(timestamp) {
    this.pendingTimestamp = timestamp > this.video.duration ? timestamp : null;
    this.video.currentTime = timestamp;
  }

  /** Seek again once the browser has learned more of the duration of a file whose timestamps start late. */
  async resumeSeek() {
    if (this.pendingTimestamp === null || this.isPainting || this.video.seeking) return;
    // Chromium drops a paused frame that arrives before the previous one has been painted.
    this.isPainting = true;
    for (let count = 0; count < 4; count++) await new Promise(requestAnimationFrame);
    this.isPainting = false;
    const { seeking, duration, currentTime } = this.video;
    if (this.pendingTimestamp !== null && !seeking && duration > currentTime) this.setTimestamp(this.pendingTimestamp);
  }
}

/** Mask the video during hidden intervals, show the reason, and let the user reveal or skip the current one. */
function maskHiddenIntervals(player) {
  const { video } = player;
  const overlay = document.getElementById("hidden");
  const [status, revealButton, skipButton] = overlay.children;
  const messages = JSON.parse(overlay.dataset.messages);
  const intervals = JSON.parse(overlay.dataset.stretches).map(([start, end], index) => ({
    start,
    end,
    message: messages[index],
  }));
  if (!intervals.length) return;
  for (const [index, interval] of [...intervals.entries()].reverse()) {
    const next = intervals[index + 1];
    interval.runEnd = next?.start <= interval.end ? next.runEnd : interval.end; // adjacent intervals are one run
  }
  const thumbnailTimes = [...document.querySelectorAll("figure[data-time]:has(img)")].map((figure) =>
    Number(figure.dataset.time),
  );
  const lastPart = player.parts.at(-1);
  let current;
  let revealedRunEnd = null;

  function updateMask() {
    const { time } = player;
    const isThumbnail = video.paused && thumbnailTimes.some((other) => Math.abs(time - other) < 2 * FRAME_TOLERANCE);
    // The first frame of the next interval can be painted before this function runs again.
    const lookahead = video.paused ? 0 : 0.1 * video.playbackRate;
    current = intervals.find(
      ({ start, end }) =>
        start <= time + lookahead && (time <= end || end >= lastPart.offset + lastPart.minDuration - FRAME_TOLERANCE),
    );
    if (current?.runEnd !== revealedRunEnd) revealedRunEnd = null;
    const isRevealed = revealedRunEnd !== null;
    const isMasked = Boolean(current) && !isThumbnail && !isRevealed;
    // Unlike a covering element or a filter, this also masks in full screen, and leaves the controls visible.
    if (isMasked || !video.seeking) video.style.objectPosition = isMasked ? "200vw 0" : "";
    if (!isMasked && !isRevealed && overlay.contains(document.activeElement)) video.focus();
    overlay.hidden = !isMasked && !isRevealed;
    overlay.classList.toggle("revealed", isRevealed);
    if (!current) return;
    const text = `Hidden until ${formatTime(current.runEnd)}. ${current.message}`;
    if (status.textContent !== text) status.textContent = text;
    const label = isRevealed ? "Hide again" : "Show anyway";
    if (revealButton.textContent !== label) revealButton.textContent = label;
    skipButton.hidden = current.runEnd >= lastPart.offset + lastPart.minDuration - FRAME_TOLERANCE;
  }

  function updateEveryFrame() {
    updateMask();
    requestAnimationFrame(updateEveryFrame);
  }

  revealButton.addEventListener("click", () => {
    revealedRunEnd = revealedRunEnd === null ? current.runEnd : null;
  });
  skipButton.addEventListener("click", () => player.seek(current.runEnd + 2 * FRAME_TOLERANCE));
  video.addEventListener("seeking", updateMask);
  video.disablePictureInPicture = true;
  updateEveryFrame();
}

/** Seek on a click or key press on any time, row or timeline of the page. */
function connectControls(player) {
  const { video } = player;
  const timelines = [...document.querySelectorAll(".strips")];
  let previousFocus = null;

  function seekAndFocus(time) {
    if (video.hidden) return;
    player.seek(time);
    if (document.activeElement !== video) previousFocus = document.activeElement;
    video.focus({ preventScroll: true });
    video.scrollIntoView({ block: "nearest" });
  }

  for (const element of document.querySelectorAll("[data-time]:not(button, :has(button))")) element.tabIndex = 0;
  for (const timeline of timelines) {
    const attributes = { role: "slider", ariaLabel: "Timeline", ariaValueMin: 0, ariaValueNow: 0 };
    Object.assign(timeline, { tabIndex: 0, ariaValueMax: timeline.dataset.duration, ...attributes });
    timeline.addEventListener("keydown", (event) => {
      const duration = Number(timeline.dataset.duration);
      const steps = { ArrowLeft: -5, ArrowRight: 5, PageDown: -60, PageUp: 60, Home: -duration, End: duration };
      if (video.hidden || event.altKey || event.ctrlKey || event.metaKey) return;
      if (event.key in steps) player.seek(Math.min(Math.max(player.time + steps[event.key], 0), duration - 0.1));
      else if (event.key === " " || event.key === "Enter") video[video.paused ? "play" : "pause"]();
      else return;
      event.preventDefault();
    });
  }
  document.addEventListener("click", ({ target, clientX }) => {
    const element = target.closest("[data-time]");
    const bounds = target.closest(".strips svg")?.getBoundingClientRect();
    if (element) seekAndFocus(Number(element.dataset.time));
    else if (bounds)
      seekAndFocus(((clientX - bounds.left) / bounds.width) * target.closest(".strips").dataset.duration);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && event.target === video) previousFocus?.focus();
    if (event.key === "Enter" && event.target.matches("[data-time]:not(button)")) {
      event.preventDefault();
      seekAndFocus(Number(event.target.dataset.time));
    }
  });
  video.addEventListener("timeupdate", () => {
    const { time } = player;
    document.dispatchEvent(new CustomEvent("moment", { detail: time }));
    for (const timeline of timelines) {
      const cursor = timeline.querySelector(".cursor");
      cursor.hidden = false;
      cursor.style.left = `${Math.min((100 * time) / timeline.dataset.duration, 100)}%`;
      Object.assign(timeline, { ariaValueNow: Math.floor(time), ariaValueText: formatTime(Math.max(time, 0)) });
    }
  });
}

const video = document.querySelector("video");
if (video) {
  const player = new Player(video, await findUrls(video.dataset));
  maskHiddenIntervals(player);
  connectControls(player);
}
for (const link of document.querySelectorAll("a[data-local-link]")) {
  const [urls] = await findUrls(link.dataset);
  if (urls) Object.assign(link, { href: urls[0], hidden: false });
}
