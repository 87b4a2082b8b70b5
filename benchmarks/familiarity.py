"""Does a model trained on real operations warn of other pictures, and not of real operations it has not seen?

python benchmarks/familiarity.py
"""

import tempfile
from pathlib import Path

import av
import numpy as np
import pandas as pd
from common import DATA, show
from recordings import CLIPS

from surgnb import Cohort
from surgnb.cohort.splits import Fold
from surgnb.phase.inference.model import predict_phases
from surgnb.phase.training.registry import make_settings
from surgnb.phase.training.trainer import PhaseTrainer
from surgnb.runtime.devices import select_compute
from surgnb.synthetic.cohort import write_cohort
from surgnb.video.codec.encoder import write_video
from surgnb.video.sources import open_source


def pattern(path: Path, kind: str) -> Path:
    """A minute of one of FFmpeg's test patterns."""
    with av.open(f"{kind}=duration=60:rate=1:size=320x240", format="lavfi") as source:
        write_video(path, (np.array(frame.to_image()) for frame in source.decode(video=0)), 1)
    return path


def main(folder: Path) -> None:
    cohort, rows = Cohort.open(DATA / "cholec80-frames"), []
    trainer = PhaseTrainer(cohort, None, make_settings(), select_compute())
    others = {
        "real clips": [open_source(path) for path in CLIPS],
        "synthetic operations": list(Cohort.open(write_cohort(folder / "synthetic", videos=4)).sources.values()),
        "test patterns": [open_source(pattern(folder / f"{kind}.mp4", kind)) for kind in ("smptebars", "testsrc")],
    }
    for left_out in cohort.sources:
        fold = Fold(tuple(name for name in cohort.sources if name != left_out))
        model = trainer.train_fold(fold, make_settings("frame", epochs=1))  # the warning does not depend on the model
        for kind, sources in {"the real operation left out": [cohort.sources[left_out]], **others}.items():
            for warnings in (" ".join(predict_phases(model, source).warnings) for source in sources):
                rows.append(
                    {
                        "recordings": kind,
                        "tried": 1,
                        "look warned of": "unlike" in warnings,
                        "length warned of": "lasts" in warnings,
                    }
                )
    show(
        "Warnings from 5 models, each trained on 4 real operations",
        pd.DataFrame(rows).groupby("recordings", sort=False).sum().reset_index(),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
