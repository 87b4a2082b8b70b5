"""Tests of the movement branch, on synthetic videos and feature maps."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from surgnb import Cohort, SkillAssessor
from surgnb.learn.statistics import compute_delong_interval
from surgnb.skill.inference.scoring import compute_occlusion_scores
from surgnb.skill.models.clip_network import CLIP_MODELS, ClipNetwork
from surgnb.skill.registry import make_skill_settings
from surgnb.synthetic.cohort import write_cohort
from surgnb.video.codec.encoder import write_video


def test_default_model_learns_from_movement(tiny_backbone, tmp_path):
    """Verify that the model separates videos that differ only in the order of a square's positions."""
    rng, expert = np.random.default_rng(0), np.arange(20) % 2 == 0
    for index, in_order in enumerate(expert):
        frames = rng.integers(0, 200, (1, 6, 8, 3), np.uint8).repeat(12, 0).repeat(8, 1).repeat(8, 2)
        for frame, position in zip(frames, range(12) if in_order else rng.permutation(12), strict=True):
            frame[16:32, 4 * position : 4 * position + 16] = 255
        write_video(tmp_path / f"v{index}.mp4", frames, 4)
    videos = pd.DataFrame({"video": [f"v{index}" for index in range(20)], "split": ["train"] * 8 + ["test"] * 12})
    cohort = Cohort.from_tables(
        videos.assign(skill=np.where(expert, "expert", "novice")), folder=tmp_path, parts="none"
    )
    assessor = SkillAssessor(backbone=tiny_backbone, width=4, epochs=5).fit(cohort)
    scores = [assessor.predict(cohort.sources[name]).score for name in videos.video[8:]]
    assert compute_delong_interval(expert[8:], scores).value >= 0.9


def test_fifth_column_matches_segment_with_most_movement(tmp_path):
    write_cohort(tmp_path, 4, length=125, size=(32, 24), cut=True, shows="fifth")
    tips = pd.read_csv(tmp_path / "tips.csv").query("tip == 'left'")
    for novice in pd.read_csv(tmp_path / "videos.csv").query("skill == 'novice'").itertuples():
        steps = tips[tips.video == novice.video][["x", "y"]].diff().abs().sum(axis=1).to_numpy()
        assert np.argmax([part.mean() for part in np.array_split(steps, 5)]) == novice.fifth


@pytest.mark.parametrize("overrides", [{"model": "whole-video-spatial"}, {"augment": True}, {"rate": "1/60"}])
def test_movement_model_survives_save_and_load(operations, tiny_backbone, tmp_path, overrides):
    assessor = SkillAssessor(backbone=tiny_backbone, width=4, epochs=1, clip=4, **{"rate": "1/2"} | overrides).fit(
        operations
    )
    assessor.save(tmp_path)
    video = operations / "videos/case06.mp4"
    assert SkillAssessor.load(tmp_path).predict(video).score == pytest.approx(assessor.predict(video).score)


def test_paper_preset_disables_movement_branch():
    assert make_skill_settings().movement and not make_skill_settings(preset="paper").movement


def make_movement_only_network():
    network = ClipNetwork(CLIP_MODELS["no-spatial"], 1, 2, movement=True).eval()
    torch.nn.init.zeros_(network.head.weight)
    torch.nn.init.constant_(network.movement.weight, -0.3)
    return network


def test_movement_branch_masks_occlusion_cuts():
    steady = torch.arange(50.0).view(50, 1, 1, 1)
    assert np.ptp(compute_occlusion_scores(make_movement_only_network(), [(slice(0, 50), steady)], 50)) < 1e-6


@pytest.mark.parametrize("length", [1, 2, 7])
def test_movement_branch_masks_padding(length):
    network, maps = make_movement_only_network(), torch.randn(2, 12, 1, 1, 1)
    maps[1, length:] *= 1000
    unpadded = network(maps[1:, :length], torch.tensor([length]))
    assert_close(network(maps, torch.tensor([12, length])).logits[1:], unpadded.logits)
