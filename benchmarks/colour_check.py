"""Measure how much of each real and synthetic operation the colour check of `phase clips` removes.

python benchmarks/colour_check.py
"""

import tempfile
import warnings
from pathlib import Path

import pandas as pd
from common import DATA, show

from surgnb import Cohort
from surgnb.core.errors import InputWarning
from surgnb.phase.analytics.out_of_body import create_color_check
from surgnb.synthetic.cohort import write_cohort
from surgnb.video.timebase import mask_in_intervals


def measure_cohort(directory: Path) -> pd.DataFrame:
    """Return each video's frame count and the percentage that is removed, with margins. It is NaN if the check does not apply."""
    rows = []
    for video, source in Cohort.open(directory).sources.items():
        times = source.timeline.shown
        check = create_color_check(source, times)
        removed = 100 * mask_in_intervals(check(times), times).mean() if check else None
        rows.append({"video": video, "frames": len(times), "percent removed": removed})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", InputWarning)
    for name in "cholec80-frames", "cholect50-instruments":
        show(name, measure_cohort(DATA / name), 1)
    with tempfile.TemporaryDirectory() as temporary:
        show("synthetic", measure_cohort(write_cohort(Path(temporary), videos=6, length=60, fps=4, size=(96, 72))), 1)
