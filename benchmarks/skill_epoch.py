"""One epoch of `aggregation` at the thesis's sizes: surgnb beside the recipe as the thesis describes it.

python benchmarks/skill_epoch.py FOLDER [--short]

Both train the same network on the same synthetic 640 x 480 videos, in batches of two clips of 256 samples, with the
same augmentation. What each does once before its first epoch (JPEG files, or the frame store) is not timed.
Both use a GPU if there is one, and the epoch then has 16 videos in place of two.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import SHORT, seconds, weights_of
from PIL import Image
from torch import nn

from surgnb.cohort.cohort import Cohort
from surgnb.cohort.skill import load_cohort_tips, load_skill_labels
from surgnb.learn.augmentation import augment_clip
from surgnb.learn.backbones import PAPER_BACKBONE, Backbone
from surgnb.runtime.devices import select_compute
from surgnb.skill.models.clip_network import ClipNetwork
from surgnb.skill.models.clips import sample_random_clip
from surgnb.skill.models.spatial_supervision import compute_dice_loss, rasterize_tips
from surgnb.skill.models.temporal_attention import apply_temporal_attention
from surgnb.skill.registry import finalize_settings, get_clip_architecture, make_skill_settings
from surgnb.skill.settings import SkillSettings
from surgnb.skill.training.dataset import SkillExample, make_examples, make_loader
from surgnb.skill.training.loop import TrainingSplit, train_clip_network
from surgnb.synthetic.cohort import write_cohort

COMPUTE = select_compute()
VIDEOS = 2 if SHORT or COMPUTE.device.type == "cpu" else 16
CLIP = 8 if SHORT else 256  # samples
LITERAL = {"literal recipe": torch.contiguous_format, "literal recipe, channels-last": torch.channels_last}


def jpeg_files(example: SkillExample, folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(len(example.times))]
    for path, picture in zip(paths, example.source.read(example.times), strict=True):
        Image.fromarray(picture).save(path, quality=90)
    return paths


def literal_epoch(
    files: dict[SkillExample, list[Path]], backbone: Backbone, settings: SkillSettings, layout: torch.memory_format
) -> None:
    """JPEG frames from disk, fp32, and the backbone and every projection inside the loop over time."""
    network = ClipNetwork(get_clip_architecture(settings), backbone.width, settings.width).to(COMPUTE.device)
    random, examples, backbone = np.random.default_rng(0), list(files), backbone.to(COMPUTE.device)
    optimizer, attention = torch.optim.Adam(network.parameters(), settings.learning_rate), network.lstm.attention
    for batch in zip(examples[::2], examples[1::2], strict=True):
        clips = []
        for example in batch:
            clip = sample_random_clip(len(example.times), settings.clip, random)
            frames = np.stack([Image.open(path).resize(backbone.size, Image.BILINEAR) for path in files[example][clip]])
            clips.append(augment_clip(frames, example.tips[clip], seed=0))
        frames, tips = (torch.from_numpy(np.stack(part)).to(COMPUTE.device) for part in zip(*clips, strict=True))
        state = memory = torch.zeros(2, settings.width, device=COMPUTE.device)
        states, maps = [], []
        for pictures in frames.unbind(1):
            with torch.no_grad():
                scaled = backbone.normalize_images(pictures).contiguous(memory_format=layout)
                cells = backbone.network.forward_features(scaled).flatten(2).transpose(1, 2)
            weights = attention(attention.appearance(cells), attention.memory(state))
            state, memory = network.lstm.cell((weights[..., None] * cells).sum(1), (state, memory))
            states.append(state)
            maps.append(weights.view(2, 7, 7))
        logits = network.head(
            apply_temporal_attention(
                torch.stack(states, 1), torch.tensor([len(states)] * 2, device=COMPUTE.device), False
            )[0]
        )
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, torch.tensor([[float(one.target)] for one in batch], device=COMPUTE.device)
        )
        optimizer.zero_grad()
        (
            loss + settings.tip_weight * compute_dice_loss(torch.stack(maps, 1), rasterize_tips(tips, (7, 7))).mean()
        ).backward()
        optimizer.step()
    loss.item()


def main(folder: Path) -> None:
    if not (folder / "cohort").exists():
        write_cohort(
            folder / "cohort",
            VIDEOS + 1,
            length=40 if SHORT else 360,
            fps=8,
            size=(160, 120) if SHORT else (640, 480),
            cut=True,
        )
    cohort, compute = Cohort.open(folder / "cohort"), COMPUTE
    given = make_skill_settings(preset="paper", epochs=1, clip=CLIP, backbone=weights_of(PAPER_BACKBONE, folder))
    settings = finalize_settings(given, cohort, has_tips=True)
    examples = list(make_examples(cohort, load_skill_labels(cohort), load_cohort_tips(cohort), settings).values())[
        :VIDEOS
    ]
    files = {example: jpeg_files(example, folder / f"jpeg{number}") for number, example in enumerate(examples)}
    loader, epochs = make_loader(settings, compute), {}
    for name, layout in LITERAL.items():
        epochs[name] = partial(literal_epoch, files, loader.extractor.backbone, settings, layout)
    for name, chosen in {"surgnb": settings, "surgnb, cached maps": replace(settings, augment=False)}.items():
        fed = replace(loader, settings=chosen)
        epochs[name] = partial(train_clip_network, TrainingSplit(examples, [], chosen, compute), fed)
        brief = replace(chosen, clip=4)  # fills the cache and loads the libraries
        train_clip_network(TrainingSplit(examples, [], brief, compute), replace(fed, settings=brief))
    taken = {name: seconds(epoch) for name, epoch in epochs.items()}
    print(f"{torch.get_num_threads()} threads; surgnb computes on {compute}")
    for name, spent in taken.items():
        print(f"{name}: {spent:.1f} s,", " and ".join(f"{taken[rival] / spent:.1f}x" for rival in LITERAL))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
