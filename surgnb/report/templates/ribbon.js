// Label each segment of a phase timeline, abbreviating names that do not fit, and show the current phase.
const getSegments = (timeline) =>
  [...timeline.querySelectorAll("rect")].map((rect) => ({
    phase: rect.dataset.phase,
    start: rect.x.baseVal.value,
    length: rect.width.baseVal.value,
    fill: rect.getAttribute("fill"),
  }));

function getTextColor(fill) {
  const [red, green, blue] = fill.match(/\w\w/g).map((channel) => parseInt(channel, 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue > 120 ? "#000" : "#fff";
}

function abbreviateName(phase, letterCount) {
  const words = phase.split(/(?<=\p{Ll})(?=\p{Lu})|[\s_]+/u);
  return words
    .map((word) => (/\d/.test(word) ? word : [...word].slice(0, letterCount).join("")))
    .join(letterCount > 1 ? " " : "");
}

function renderLabels(timeline) {
  const names = timeline.querySelector(".names"),
    duration = timeline.querySelector("svg").viewBox.baseVal.width;
  const segments = getSegments(timeline).filter((segment) => (segment.length / duration) * timeline.clientWidth > 12);
  const phases = [...new Set(getSegments(timeline).map((segment) => segment.phase))];
  names.replaceChildren();
  for (const segment of segments) {
    const label = names.appendChild(document.createElement("span"));
    Object.assign(label.style, {
      left: `${(100 * segment.start) / duration}%`,
      width: `${(100 * segment.length) / duration}%`,
      color: getTextColor(segment.fill),
    });
    const isUnambiguous = (letterCount) =>
      phases.every(
        (other) =>
          other === segment.phase || abbreviateName(other, letterCount) !== abbreviateName(segment.phase, letterCount),
      );
    for (label.textContent of [
      ...[99, 4, 2, 1].filter(isUnambiguous).map((letterCount) => abbreviateName(segment.phase, letterCount)),
      "",
    ]) {
      if (label.scrollWidth <= label.clientWidth && label.scrollHeight <= label.clientHeight) break;
    }
  }
}

for (const timeline of document.querySelectorAll(".ribbon")) {
  new ResizeObserver(() => renderLabels(timeline)).observe(timeline.querySelector("svg"));
  const segments = getSegments(timeline);
  document.addEventListener("moment", ({ detail: time }) => {
    timeline.querySelector("output").value =
      segments.find((segment) => segment.start <= time && time < segment.start + segment.length)?.phase ?? "";
  });
}
