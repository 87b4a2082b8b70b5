"""What the default `phase train` costs: time, memory and cache, on five real operations and on eighty synthetic ones.

python benchmarks/phase_training.py FOLDER five eighty
"""

import tempfile
import time
from pathlib import Path

import pandas as pd
from common import DATA, SURGNB, peak_gib, run_studies, show

from surgnb.synthetic.cohort import write_cohort


def cost(cohort: Path, model: Path, cache: str, *options: str) -> dict[str, float]:
    """Of one whole command. The cache's size is taken afterwards."""
    start = time.perf_counter()
    memory = peak_gib([SURGNB, "phase", "train", cohort, "--out", model, "--force", *options], SURGNB_CACHE=cache)
    seconds, kept = time.perf_counter() - start, sum(path.stat().st_size for path in Path(cache).rglob("*"))
    return {"seconds": seconds, "peak GiB": memory, "cache GB": kept / 1e9}


def five(folder: Path) -> None:
    """The real operations without their tool labels, with an empty cache. Then `--quick`, with their maps cached."""
    (cohort := folder / "five").mkdir(exist_ok=True)
    for name in "frames", "phase_annotations", "videos.csv":
        if not (cohort / name).exists():
            (cohort / name).symlink_to(DATA / "cholec80-frames" / name)
    with tempfile.TemporaryDirectory() as cache:
        rows = {
            "default": cost(cohort, folder / "model", cache),
            "--quick": cost(cohort, folder / "quick", cache, "--quick"),
        }
    show("Five real operations", pd.DataFrame(rows).T.reset_index(names="run"))


def eighty(folder: Path) -> None:
    """Eighty operations that are long enough for views, sampled sparsely so that the views are most of the work."""
    if not (cohort := folder / "eighty").exists():
        write_cohort(cohort, videos=80, length=400, fps=1)
    with tempfile.TemporaryDirectory() as cache:
        row = cost(cohort, folder / "large", cache, "--rate", "1/8")
    show("Eighty synthetic operations", pd.DataFrame([row]))


if __name__ == "__main__":
    run_studies(__doc__, [five, eighty])
