// Edits to an operation's labels. A segment is [phase, start, end, reviewed], and here they cover its whole duration.

export const UNLABELLED = "unlabelled";
export const TIME_TOLERANCE = 1e-4;
const OPEN_END = 48 * 3600; // the server's end time for an open-ended row

export const filterLabelled = (segments) => segments.filter(([phase]) => phase !== UNLABELLED);
export const isReviewed = (segments) =>
  filterLabelled(segments).length > 0 && filterLabelled(segments).every((segment) => segment[3]);
export const findSegmentIndex = (segments, time) =>
  Math.max(
    0,
    segments.findLastIndex((segment) => segment[1] <= time + TIME_TOLERANCE),
  );
const roundTime = (time) => Math.round(time * 1e6) / 1e6;

// Join adjacent segments with the same label, drop empty ones, and round times to microseconds.
function joinSegments(segments) {
  const result = [];
  for (const [phase, start, end, isFlagged] of segments) {
    const reviewed = isFlagged && phase !== UNLABELLED;
    const last = result.at(-1);
    if (last && (end - start < TIME_TOLERANCE || (last[0] === phase && last[3] === reviewed))) last[2] = roundTime(end);
    else if (end - start >= TIME_TOLERANCE) result.push([phase, last?.[2] ?? 0, roundTime(end), reviewed]);
  }
  return result;
}

// Return `segments` with each gap as an unlabelled segment. Only an open-ended segment is clipped to `duration`.
export function fillGaps(segments, duration) {
  const result = [];
  for (const [phase, start, end, reviewed] of segments) {
    const last = end < OPEN_END ? end : Math.max(start, duration);
    result.push([UNLABELLED, result.at(-1)?.[2] ?? 0, start, false], [phase, start, last, reviewed]);
  }
  const end = result.at(-1)?.[2] ?? 0;
  return joinSegments([...result, [UNLABELLED, end, Math.max(end, duration), false]]);
}

export const sumSeconds = (segments) => segments.reduce((sum, [, start, end]) => sum + end - start, 0);

// Assign `phase` to the interval `from` to `to`. A correction to a reviewed operation is reviewed too.
export function setPhaseInterval(segments, phase, from, to) {
  const before = segments
    .filter((segment) => segment[1] < from)
    .map(([name, start, end, reviewed]) => [name, start, Math.min(end, from), reviewed]);
  const after = segments
    .filter((segment) => segment[2] > to)
    .map(([name, start, end, reviewed]) => [name, Math.max(start, to), end, reviewed]);
  return joinSegments([...before, [phase, from, to, isReviewed(segments)], ...after]);
}

// Move the start of the segment at `index` to `time`.
export function moveSegmentStart(segments, index, time) {
  const [phase, start] = segments[index];
  return time < start
    ? setPhaseInterval(segments, phase, time, start)
    : setPhaseInterval(segments, segments[index - 1][0], start, time);
}

// Assign `phase` from `time` to the next boundary. If it is already the current phase, move its start to `time`.
export function startPhase(segments, phase, time) {
  const index = findSegmentIndex(segments, time);
  if (segments[index][0] === phase) return index ? moveSegmentStart(segments, index, time) : segments;
  return setPhaseInterval(segments, phase, time, segments[index][2]);
}

// End the segment at `time`. The phase that it covered in the `previousVersions` versions resumes, or else the one before it.
export function endSegment(segments, time, previousVersions) {
  const index = findSegmentIndex(segments, time);
  const [phase, , end] = segments[index];
  const covered = previousVersions
    .map((version) => version[findSegmentIndex(version, time)][0])
    .findLast((other) => other !== phase);
  const resumed = (covered === UNLABELLED ? null : covered) ?? segments[index - 1]?.[0] ?? UNLABELLED;
  return setPhaseInterval(segments, resumed, time, end);
}

// Assign the segment at `index` to the previous phase, or to the next one if it is the first.
export function removeSegment(segments, index) {
  const neighbour = segments[index - 1] ?? segments[index + 1];
  return setPhaseInterval(segments, neighbour?.[0] ?? UNLABELLED, segments[index][1], segments[index][2]);
}

export const setReviewed = (segments, reviewed) =>
  joinSegments(segments.map(([phase, start, end]) => [phase, start, end, reviewed]));

// Return the index of the segment whose start is nearest to `time`, or 0 if there is no boundary.
export function findNearestBoundary(segments, time) {
  const index = findSegmentIndex(segments, time);
  const isEndNearer = index + 1 < segments.length && (!index || segments[index][2] - time < time - segments[index][1]);
  return isEndNearer ? index + 1 : index;
}
