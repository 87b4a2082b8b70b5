"""Time and memory of training phase models and of running them live, beside plain PyTorch in the same run.

    python benchmarks/phase_speed.py FOLDER STUDY... [--short]

The studies are the functions in `STUDIES`. Both sides use a GPU if there is one. Run nothing else on the machine meanwhile.
"""

from fractions import Fraction
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from baselines import DenseOperA
from common import DATA, SHORT, SURGNB, peak_gib, run_studies, seconds, show
from torch.nn.functional import cross_entropy

from surgnb import Cohort
from surgnb.learn.backbones import Backbone, BackboneSpec
from surgnb.learn.features import FeatureExtractor
from surgnb.learn.group_drsl import SiteWeights
from surgnb.learn.training import OptimizerConfig, TrainingState, train_epoch
from surgnb.phase.inference.streaming import PhaseStream
from surgnb.phase.opera_plus.ensemble import EnsembleClassifier
from surgnb.phase.training.frame_classifier import PhaseExample
from surgnb.phase.training.registry import make_settings
from surgnb.phase.training.temporal import SequenceClassifier, make_video_loss
from surgnb.runtime.devices import select_compute
from surgnb.runtime.distributed import GradientAccumulator


def opera_epoch(lengths: list[int], repeats: int) -> dict[str, float]:
    """Seconds for one step on a video of each length, with 2,048 features. surgnb starts from arrays in main memory."""
    compute, random = select_compute(), np.random.default_rng(0)
    videos = [PhaseExample(random.standard_normal((n, 2048), np.float32), random.integers(7, size=n)) for n in lengths]
    errors, weights, sites = [torch.rand(n) for n in lengths], torch.ones(7), SiteWeights([""] * len(lengths))
    head = SequenceClassifier(make_settings("opera"), 2048, 7).to(compute.device)
    loss = make_video_loss(head.network, head.standardize, videos, errors, {"": weights}, sites, compute)
    ours = partial(
        train_epoch,
        TrainingState(head, OptimizerConfig(1, 1e-5), sites),
        GradientAccumulator(head, loss, compute),
        range(len(videos)),
    )

    dense, weights = DenseOperA(2048, 7).to(compute.device), weights.to(compute.device)
    optimizer = torch.optim.Adam(dense.parameters(), 1e-5)
    tensors = [
        [torch.as_tensor(part).to(compute.device) for part in (one.inputs, one.labels, error)]
        for one, error in zip(videos, errors, strict=True)
    ]

    def theirs() -> None:
        for features, labels, error in tensors:
            logits, n = dense(features)
            optimizer.zero_grad()
            (value := cross_entropy(logits, labels, weights) + n @ error).backward()
            optimizer.step()
        value.item()

    first = seconds(ours)  # on a GPU, this one records the graphs
    seconds(theirs)
    times = {"surgnb, first": first, "surgnb": seconds(ours, repeats), "dense": seconds(theirs, repeats)}
    return times | {"dense / surgnb": times["dense"] / times["surgnb"]}


def training(folder: Path) -> None:
    """OperA's training step, and an epoch at Cholec80's lengths."""
    lengths = [300, 500, 700]
    if not SHORT:
        lengths = Cohort.open(DATA / "cholec80-tools").videos.query("split == 'train'").duration.astype(int).tolist()
    longest = 1000 if SHORT else 6000
    rows = [
        {"job": f"a step, {longest:,} samples"} | opera_epoch([longest], 3),
        {"job": f"an epoch, {len(lengths)} operations"} | opera_epoch(lengths, 1),
    ]
    show("OperA training, seconds", pd.DataFrame(rows))


def ten_hours(folder: Path) -> None:
    """Peak memory of `phase train` on one ten-hour video of 2,048 random features."""
    (folder / "ten/features").mkdir(parents=True, exist_ok=True)
    np.save(folder / "ten/features/long.npy", np.random.default_rng(0).standard_normal((36_000, 2048), np.float32))
    (folder / "ten/phases.csv").write_text("video,phase,start\nlong,A,0\nlong,B,18000\n")
    command = [
        SURGNB,
        "phase",
        "train",
        folder / "ten",
        "--fps",
        "1",
        "--model",
        "opera",
        "--epochs",
        "1",
        "--out",
        folder / "long",
        "--force",
    ]
    show("Training on 36,000 samples", pd.DataFrame([{"peak GiB": peak_gib(command)}]))


def live(folder: Path) -> None:
    """A live step one hour in, backbone aside, and the memory of a ten-hour stream."""
    import psutil

    heads = {name: SequenceClassifier(make_settings(name), 768, 7).eval() for name in ("opera-lstm", "opera")}
    heads["opera-plus"], rows = EnsembleClassifier(make_settings(), 7, 7, members=6, stride=4, pictures=True).eval(), []
    for name, head in heads.items():
        features = np.random.default_rng(0).standard_normal((3800, head.channels), np.float32)
        before, stream = psutil.Process().memory_info().rss, PhaseStream(head, None, list("abcdefg"), Fraction(1))
        for row in features[:3600]:
            stream.step(row)
        step = seconds(partial(stream.step, features[3600]), 199)
        again = seconds(partial(head.probabilities, features[:3600]), 5)
        for count in range(stream.count, 36_000):
            stream.step(features[count % 3800])
        grown = (psutil.Process().memory_info().rss - before) / 2**30
        rows.append(
            {
                "model": name,
                "step, ms": 1000 * step,
                "prefix again, ms": 1000 * again,
                "times": again / step,
                "GiB after 10 h": grown,
            }
        )
    show("Live", pd.DataFrame(rows))


@torch.no_grad()
def live_frames(folder: Path) -> None:
    """A live step one hour in, from a 480p frame to its phase, with ResNet-50 and OperA of random weights."""
    compute, random = select_compute(), np.random.default_rng(0)
    backbone = Backbone(BackboneSpec("random", "resnet50", (224, 224), (0.5,) * 3, (0.25,) * 3))
    frame = random.integers(256, size=(480, 854, 3), dtype=np.uint8)
    stream = PhaseStream(
        SequenceClassifier(make_settings("opera"), 2048, 7).eval(),
        FeatureExtractor(backbone, compute),
        list("abcdefg"),
        Fraction(1),
    )
    list(stream.follow([frame, *[None] * 3599]))
    network, dense = backbone.network.to(compute.device), DenseOperA(2048, 7).to(compute.device)
    past = torch.randn(3600, 2048, device=compute.device)

    def plain() -> int:
        pixels = torch.from_numpy(cv2.resize(frame, (224, 224), interpolation=cv2.INTER_AREA)).to(compute.device)
        newest = network((pixels.permute(2, 0, 1).contiguous()[None] / 255 - 0.5) / 0.25)
        return dense(torch.cat([past, newest]))[0][-1].argmax().item()

    ours, theirs = seconds(partial(stream.step, frame), 9 if SHORT else 99), seconds(plain, 1 if SHORT else 9)
    show(
        f"Live, on {compute}",
        pd.DataFrame([{"surgnb, ms": 1000 * ours, "plain, ms": 1000 * theirs, "times": theirs / ours}]),
    )


STUDIES = training, ten_hours, live, live_frames

if __name__ == "__main__":
    run_studies(__doc__, STUDIES)
