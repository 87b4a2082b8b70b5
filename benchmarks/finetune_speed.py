"""An epoch of fine-tuning a backbone: surgnb beside PNG frames, a DataLoader and fp32.

    python benchmarks/finetune_speed.py FOLDER [--short]

Both see the same real frames in batches of the same size, with a shift, a scale and a turn, and a phase and a tool head. What
each does once before its first epoch (PNG files, or the frame store) is not timed. Both use a GPU if there is one.
"""

import copy
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import DATA, SHORT, seconds, show, weights_of
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from surgnb import Cohort
from surgnb.learn.backbones import DEFAULT_BACKBONE, PAPER_BACKBONE, Backbone, load_backbone
from surgnb.learn.training import OptimizerConfig
from surgnb.phase.training.finetuning import FrameNetwork, finetune_network
from surgnb.phase.training.frame_classifier import PhaseExample
from surgnb.runtime.devices import select_compute
from surgnb.synthetic.cohort import write_cohort
from surgnb.video.loader import get_cached_frames

COMPUTE = select_compute()
BATCH, FRAMES = (16, 320) if COMPUTE.device.type == "cpu" else (64, None)
if SHORT:
    BATCH, FRAMES = 8, 16


class PngFrames(Dataset):
    def __init__(self, paths: list[Path], example: PhaseExample, backbone: Backbone) -> None:
        self.paths, self.example = paths, example
        self.prepare = transforms.Compose([
            transforms.Resize(backbone.size),
            transforms.RandomAffine(20, (0.075, 0.075), (0.85, 1.15), interpolation=transforms.InterpolationMode.BILINEAR),
            transforms.ToTensor(),
            transforms.Normalize(backbone.spec.mean, backbone.spec.std),
        ])  # fmt: skip

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int, Tensor]:
        return (
            self.prepare(Image.open(self.paths[row])),
            self.example.labels[row],
            torch.tensor(self.example.tools[row]),
        )


def plain_epoch(network: nn.Module, width: int, frames: Dataset) -> None:
    model = nn.Sequential(network, nn.Linear(width, 7 + 7)).to(COMPUTE.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for batch in DataLoader(frames, BATCH, shuffle=True, num_workers=min(os.cpu_count() or 1, 8)):
        pictures, labels, tools = (part.to(COMPUTE.device) for part in batch)
        phase_logits, tool_logits = model(pictures).split(7, dim=1)
        loss = nn.functional.cross_entropy(phase_logits, labels)
        optimizer.zero_grad()
        (loss + nn.functional.binary_cross_entropy_with_logits(tool_logits, tools)).backward()
        optimizer.step()
    loss.item()


def race(name: str, folder: Path, cohort: Cohort, video: str, paths: list[Path]) -> dict[str, object]:
    backbone, source = load_backbone(weights_of(name, folder)), cohort.sources[video]
    times = source.get_sample_times(cohort.rate)[: len(paths)]
    tools = np.random.default_rng(0).integers(2, size=(len(times), 7)).astype(np.float32)  # any labels cost the same
    example = PhaseExample(
        get_cached_frames(source, times, backbone.size), cohort.get_phase_indices(video, times), tools
    )
    network, schedule = FrameNetwork(copy.deepcopy(backbone), 7, 7), OptimizerConfig(1, 1e-4, 0.01, average=0.98)
    ours = seconds(lambda: finetune_network(network, [example], [], 7, schedule, COMPUTE, batch_size=BATCH))
    theirs = seconds(lambda: plain_epoch(backbone.network, backbone.width, PngFrames(paths, example, backbone)))
    return {"backbone": name, "frames": len(paths), "surgnb": ours, "plain": theirs, "plain / surgnb": theirs / ours}


def main(folder: Path) -> None:
    cohort = Cohort.open(
        write_cohort(folder / "cohort", videos=3, length=40, fps=1) if SHORT else DATA / "cholec80-frames"
    )
    video = cohort.videos.duration.idxmax()
    times = cohort.sources[video].get_sample_times(cohort.rate)[:-2][:FRAMES]  # the last frames lie past the labels
    paths = [folder / "png" / f"{number}.png" for number in range(len(times))]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for path, picture in zip(paths, cohort.sources[video].read(times), strict=True):
        Image.fromarray(picture).save(path)
    race(PAPER_BACKBONE, folder, cohort, video, paths[:BATCH])  # loads the libraries
    rows = [race(name, folder, cohort, video, paths) for name in (PAPER_BACKBONE, DEFAULT_BACKBONE)]
    show(f"An epoch of fine-tuning on {COMPUTE}, seconds", pd.DataFrame(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
