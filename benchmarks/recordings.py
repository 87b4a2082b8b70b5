"""Long recordings for timing, made by joining the real clips end to end without re-encoding."""

import subprocess
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import av
from common import DATA

CLIPS = sorted((DATA / "cholec80-clips").glob("clip*.mp4"))


def join(path: Path, minutes: float, clips: list[Path] = CLIPS) -> Path:
    """Write `clips` over and over into `path`, until it lasts at least `minutes`."""
    with av.open(str(path), "w") as out, av.open(str(clips[0])) as first:
        out.metadata["title"] = path.stem
        stream, offset = out.add_stream_from_template(first.streams.video[0]), 0
        for clip in cycle(clips):
            with av.open(str(clip)) as source:
                packets = [packet for packet in source.demux(video=0) if packet.size]
                start, tick = min(packet.pts for packet in packets), packets[0].time_base
                length = max(packet.pts + packet.duration for packet in packets) - start
                for packet in packets:
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts - start + offset,
                        packet.dts - start + offset,
                        stream,
                    )
                    out.mux(packet)
            if (offset := offset + length) * tick >= 60 * minutes:
                break
    return path


THEATRE = ["-vf", "scale=1920:1080,fps=30000/1001", "-frames:v", "960", "-b:v", "10M", "-preset", "veryfast"]
KINDS = {  # how ffmpeg remakes 32 s of the real clips, which are 480p H.264 at 25 fps with key frames 10 s apart
    "1080p": [*THEATRE, "-c:v", "libx264", "-g", "30", "-sc_threshold", "0"],
    "1080p-hevc": [*THEATRE, "-c:v", "libx265", "-x265-params", "keyint=30:scenecut=0:log-level=error"],
    "1080p-gop60": [*THEATRE, "-c:v", "libx264", "-g", "60", "-sc_threshold", "0"],
    "480p": [],
}


def recording(folder: Path, kind: str, minutes: float) -> Path:
    """A recording of one of `LABEL_SCHEMAS`. It is kept in `folder`, since encoding takes longer than most studies."""
    path, loop = folder / f"{kind}-{minutes:g}min.mp4", folder / f"{kind}-loop.mp4"
    if path.exists():
        return path
    if KINDS[kind] and not loop.exists():
        source = join(folder / "clips.mp4", 1, CLIPS[1:])
        subprocess.run(["ffmpeg", "-v", "error", "-i", source, *KINDS[kind], loop], check=True)
    return join(path, minutes, [loop] if KINDS[kind] else CLIPS)


def distinct_copies(folder: Path, count: int, minutes: float) -> list[Path]:
    """Recordings of the real clips that differ in their titles, so that the cache cannot take one for another."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"case{number:02}.mp4" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            join(path, minutes, CLIPS[number % len(CLIPS) :])
    return paths


def default_model(folder: Path) -> Path:
    """The default phase model, trained on the real frames and then set to sample at 1 Hz."""
    from surgnb import PhaseRecognizer

    if not (folder / "model").exists():
        recognizer = PhaseRecognizer().fit(DATA / "cholec80-frames")
        recognizer._model = replace(recognizer.model, settings=replace(recognizer.model.settings, rate="1"))
        recognizer.save(folder / "model")
    return folder / "model"
