"""How quickly `surgnb review` opens and seeks, in Chromium, on synthetic recordings.

python benchmarks/review.py DIRECTORY [--height 1080] [--backbone NAME]
python benchmarks/review.py DIRECTORY --edits [300 3000]    the cost of an edit against the number of operations
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import av
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from numbered_videos import write
from reviewing import ReviewServer, launch_chromium, read_rows, wait_until

from surgnb.review.jobs import save_proposal
from surgnb.review.project import open_review
from surgnb.review.recordings import check_recordings
from surgnb.review.segments import normalize_segments


def write_looped_video(clip: Path, path: Path, seconds: int, repeat_count: int) -> None:
    """Write `clip`, which lasts `seconds`, to `path` `repeat_count` times without re-encoding it."""
    with av.open(str(path), "w") as container:
        for repeat_index in range(repeat_count):
            with av.open(str(clip)) as source:
                stream = source.streams.video[0]
                output_stream = (
                    container.streams.video[0] if repeat_index else container.add_stream_from_template(stream)
                )
                shift = int(repeat_index * seconds / stream.time_base)
                for packet in (packet for packet in source.demux(stream) if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, output_stream
                    container.mux(packet)


def write_archive(directory: Path, height: int) -> None:
    """Write 298 short labelled recordings, and a two-hour one as MP4 and as MPEG-TS, with a keyframe every two seconds."""
    size = height, height * 16 // 9 // 6 * 6
    clip = write(directory / "clip.mp4", range(250), size=size, options={"g": "50", "preset": "veryfast"})
    (archive := directory / "archive").mkdir()
    write_looped_video(clip, archive / "long.mp4", 10, 720)
    write_looped_video(clip, archive / "stream.ts", 10, 720)
    rows = ["video,phase,start,end"]
    for number in range(298):
        write(archive / f"case {number} of many.mp4", range(number * 13, number * 13 + 70), 1, start=-number * 13)
        rows += [f"case {number} of many,Phase {phase},{10 * phase},{10 * phase + 10}" for phase in range(7)]
    (archive / "phases.csv").write_text("\n".join(rows))


SEEK_SCRIPT = """async (time) => {
    const [field, picture] = ["time", "picture"].map((id) => document.getElementById(id));
    const began = performance.now();
    field.value = time;
    field.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
    while (picture.ariaBusy === "true") await new Promise((resolve) => setTimeout(resolve, 2));
    return (performance.now() - began) / 1000;
}"""


def measure_seek_latency(window: object) -> str:
    """Return the median and maximum seconds from a seek to its rendered frame, as text."""
    latencies = [
        window.page.evaluate(SEEK_SCRIPT, time) for time in np.random.default_rng(0).uniform(0, 7200, 15).tolist()
    ]
    return f"median {np.median(latencies):.2f} s, worst {max(latencies):.2f} s"


def create_segments(boundary: float) -> list[tuple[str, float, float, bool]]:
    """Return seven unreviewed phases over 70 s, of which the second starts at `boundary`."""
    starts = [0, boundary, *range(20, 80, 10)]
    return [(f"Phase {index}", starts[index], starts[index + 1], False) for index in range(7)]


def measure_edit_cost(directory: Path, operation_count: int, edit_count: int = 200) -> tuple[float, float]:
    """Return the median seconds of an edit request and the mean seconds of a proposal, with every operation labelled."""
    shutil.rmtree(directory, ignore_errors=True)
    (directory / ".review").mkdir(parents=True)
    recording = write(directory / ".review/clip.mp4", range(70), 1)
    videos = [f"case{index:05}" for index in range(operation_count)]
    (directory / "videos.csv").write_text(
        "video,path\n" + "".join(f"{video},{recording.resolve()}\n" for video in videos)
    )
    with open_review(directory) as review:
        check_recordings(review)
        start = time.perf_counter()
        for video in videos:
            assert save_proposal(review, video, normalize_segments(create_segments(10)), [], [])
        proposal_seconds = (time.perf_counter() - start) / operation_count
    with ReviewServer("--out", directory) as server:
        durations, base, video = [], create_segments(10), videos[operation_count // 2]
        for step in range(edit_count):
            server.get_json("cohort", video=video)  # as the open page does
            segments, start = create_segments(1 + step / 16), time.perf_counter()
            base = server.post_json("edit", video=video, base=base, segments=segments, id=str(step))["segments"]
            durations.append(time.perf_counter() - start)
        start = time.perf_counter()
        wait_until(lambda: read_rows(directory, video) == segments)
        export_seconds = time.perf_counter() - start
    median, high = np.percentile(durations, [50, 95])
    print(
        f"{operation_count} operations: an edit takes {1000 * median:.1f} ms (95th percentile {1000 * high:.1f} ms), "
        f"saving a proposal {1000 * proposal_seconds:.1f} ms; phases.csv is current {export_seconds:.2f} s after the last edit"
    )
    return median, proposal_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--backbone", default="convnext_atto.d2_in1k")
    parser.add_argument("--edits", type=int, nargs="*", metavar="OPERATION_COUNT")
    options = parser.parse_args()
    if options.edits is not None:
        costs = np.array(
            [measure_edit_cost(options.directory / f"edits-{count}", count) for count in options.edits or (300, 3000)]
        )
        print("largest against smallest: an edit {:.2f} times, a proposal {:.2f} times".format(*costs[-1] / costs[0]))
        return
    if not (options.directory / "archive").exists():
        write_archive(options.directory, options.height)
    shutil.rmtree(output_directory := options.directory / "labels", ignore_errors=True)
    start_time = time.monotonic()
    with ReviewServer(
        options.directory / "archive", "--out", output_directory, "--parts", "none", "--backbone", options.backbone
    ) as server:
        print(f"first start, with the labels of 298 operations: {time.monotonic() - start_time:.1f} s")
        with launch_chromium() as open_tab:
            window, start_time = open_tab(), time.monotonic()
            window.open_url(server.url)
            window.wait_for_element("#rows tr:nth-child(300)")
            print(f"the list of 300 opens: {time.monotonic() - start_time:.2f} s")
            for video in "stream", "long":
                start_time = time.monotonic()
                window.open_url(server.get_page_url(video))
                window.wait_for_element("#picture[aria-busy=false]", timeout=120)
                print(f"{video}: two hours open, with a frame: {time.monotonic() - start_time:.2f} s")
                window.wait_for_element("#waiting[hidden]", timeout=120)
                print(
                    f"{video}: ready after {time.monotonic() - start_time:.2f} s; a seek: {measure_seek_latency(window)}"
                )
            server.post_json("job", kind="quick")
            time.sleep(20)
            print(f"a seek during training: {measure_seek_latency(window)}")
            start_time = time.monotonic()
            window.press_keys("1")
            window.wait_until_idle()
            print(f"an edit is saved during training: {time.monotonic() - start_time:.2f} s")


if __name__ == "__main__":
    main()
