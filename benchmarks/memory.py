"""Peak memory of whole commands, on a long recording and on a large cohort.

python benchmarks/memory.py
"""

import tempfile
from pathlib import Path

import av
import numpy as np
import pandas as pd
from common import SURGNB, peak_gib, show
from recordings import join

from surgnb import Cohort, PhaseRecognizer
from surgnb.learn.backbones import Backbone, BackboneSpec, save_backbone
from surgnb.synthetic.cohort import write_cohort


def minute(path: Path) -> Path:
    """A minute of plain 854 x 480 H.264 at 25 fps, which is quick to decode."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, width=854, height=480, options={"preset": "superfast"})
        for number in range(1500):
            frame = av.VideoFrame.from_ndarray(np.full((720, 854), 60 + number // 25, np.uint8), format="yuv420p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def recordings(folder: Path) -> list[dict[str, object]]:
    """`phase predict` with opera-plus on a tiny backbone, so that what grows is not hidden by what does not."""
    save_backbone(Backbone(BackboneSpec("tiny", "test_resnet", (64, 64), (0.5,) * 3, (0.25,) * 3)), folder / "backbone")
    cohort = Cohort.open(write_cohort(folder / "cohort", videos=4, length=30))
    PhaseRecognizer(backbone=folder / "backbone", epochs=1).fit(cohort).save(folder / "model")
    clip, rows = minute(folder / "minute.mp4"), []
    for minutes in 40, 420:
        command = [
            SURGNB,
            "phase",
            "predict",
            folder / "model",
            join(folder / "long.mp4", minutes, [clip]),
            "--out",
            folder / "out",
        ]
        rows.append(
            {
                "job": f"phase predict, {minutes} minutes",
                "peak GiB": peak_gib(command, SURGNB_CACHE=str(folder / "cache")),
            }
        )
    return rows


def cohorts(folder: Path) -> list[dict[str, object]]:
    """One epoch of `phase train` on random features: 600 samples of 768 in each video."""
    (folder / "features").mkdir()
    random, rows = np.random.default_rng(0), []
    for count in 80, 800:
        for number in range(count):
            np.save(folder / f"features/v{number}.npy", random.random((600, 768), np.float32))
        (folder / "phases.csv").write_text(
            "video,phase,start\n" + "".join(f"v{n},A,0\nv{n},B,300\n" for n in range(count))
        )
        command = [
            SURGNB,
            "phase",
            "train",
            folder,
            "--fps",
            "1",
            "--epochs",
            "1",
            "--out",
            folder / "model",
            "--force",
        ]
        rows.append({"job": f"phase train, {count} videos", "peak GiB": peak_gib(command)})
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        show("Peak resident memory", pd.DataFrame(recordings(Path(first)) + cohorts(Path(second))))
