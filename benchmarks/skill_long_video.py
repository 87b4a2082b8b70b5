"""Peak memory of `whole-video`, at the thesis's sizes, on a synthetic 24-minute recording at 59 frames a second.

python benchmarks/skill_long_video.py FOLDER

The model is trained for one epoch on a tiny cohort, since memory does not depend on what it has learnt.
"""

import resource
import subprocess
import sys
from pathlib import Path

import av

from surgnb import Cohort, SkillAssessor
from surgnb.synthetic.cohort import write_cohort

FRAMES, FPS = 24 * 60 * 59, 59


def write_loop(short: Path, path: Path) -> None:
    """Repeat a recording's packets, which is far quicker than drawing 24 minutes."""
    with av.open(short) as source, av.open(path, "w") as target:
        stream, count = target.add_stream_from_template(source.streams.video[0]), source.streams.video[0].frames
        step = int(count / FPS / source.streams.video[0].time_base)
        for repeat in range(-(-FRAMES // count)):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size:
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts + repeat * step,
                        packet.dts + repeat * step,
                        stream,
                    )
                    target.mux(packet)


def prepare(folder: Path) -> None:
    cohort = Cohort.open(write_cohort(folder / "cohort", 6, length=10, fps=FPS, size=(640, 480), cut=True))
    SkillAssessor("whole-video", preset="paper", epochs=1).fit(cohort).save(folder / "model", force=True)
    write_loop(cohort.sources["case01"].path, folder / "long.mp4")


def main(folder: Path) -> None:
    if not (folder / "long.mp4").exists():  # in a process of its own, so that training does not count
        subprocess.run([sys.executable, __file__, folder, "prepare"], check=True)
    prediction = SkillAssessor.load(folder / "model").predict(folder / "long.mp4")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(prediction.source.timeline.shown)} frames; attention over {len(prediction.attention)} samples")
    print(f"sums to {prediction.attention.sum():.4f}; maps {prediction.spatial.shape}; peak memory {peak:.2f} GiB")


if __name__ == "__main__":
    (prepare if sys.argv[2:] else main)(Path(sys.argv[1]))
