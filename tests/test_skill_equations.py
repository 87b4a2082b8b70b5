"""Compare the networks with unvectorized reference implementations of the thesis's equations."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from surgnb.skill.models.clip_network import CLIP_MODELS, ClipNetwork, compute_tip_loss
from surgnb.skill.models.video_network import TemporalNetwork
from surgnb.skill.training.dataset import NetworkInput, SkillExample
from surgnb.skill.training.loop import compute_skill_loss

ROWS, COLUMNS, CHANNELS, WIDTH = 2, 3, 5, 6
LOCATIONS = list(product(range(ROWS), range(COLUMNS)))


def step_lstm(lstm, x, h, c):
    w_x, w_h, b_x, b_h = lstm.parameters()
    i, f, g, o = (w_x @ x + b_x + w_h @ h + b_h).chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def compute_reference_temporal_attention(states, scale):
    exps = [torch.exp(h @ states[-1] / scale) for h in states]  # 3.11
    return sum(e / sum(exps) * h for e, h in zip(exps, states, strict=True))  # 3.12, 3.13


def run_reference_network(network, clip):
    """Return the logit of one unpadded `clip`, and its attention maps as dictionaries by location."""
    h = c = torch.zeros(WIDTH)
    architecture, states, maps = network.architecture, [], []
    for p in clip:
        if architecture.pooling == "mean":
            h, c = step_lstm(network.lstm, sum(p[location] for location in LOCATIONS) / len(LOCATIONS), h, c)
        else:
            m_a, m_s, m_o = network.lstm.attention.parameters()
            f = {
                location: torch.exp(m_o[0] @ torch.relu(m_a @ p[location] + m_s @ h)) for location in LOCATIONS
            }  # 3.1 to 3.3
            maps.append(a := {location: f[location] / sum(f.values()) for location in LOCATIONS})  # 3.4
            x = (
                p[max(a, key=a.get)]
                if architecture.pooling == "selection"
                else sum(a[location] * p[location] for location in LOCATIONS)
            )
            h, c = step_lstm(network.lstm.cell, x, h, c)
        states.append(h)
    final = (
        compute_reference_temporal_attention(states, math.sqrt(WIDTH) if network.scaled else 1)
        if architecture.temporal
        else h
    )
    return network.head(final)[0], maps


def compute_reference_tip_loss(network, clip, maps, tips):
    frames = [
        (p, a, [xy for xy in points.tolist() if not math.isnan(xy[0])])
        for p, a, points in zip(clip, maps, tips, strict=True)
    ]
    frames = [frame for frame in frames if frame[2]]
    if network.architecture.supervision == "dice":
        tip_locations = [(a, {(int(y * ROWS), int(x * COLUMNS)) for x, y in points}) for _, a, points in frames]  # 3.5
        return 1 - 2 * sum(a[location] for a, b in tip_locations for location in b) / sum(
            sum(a.values()) + len(b) for a, b in tip_locations
        )  # 3.6
    grid_y, grid_x = torch.meshgrid(torch.arange(32 * ROWS) + 0.5, torch.arange(32 * COLUMNS) + 0.5, indexing="ij")
    errors = []
    for p, a, points in frames:
        heat_map = network.branch(
            torch.stack([a[location] * p[location] for location in LOCATIONS]).view(1, ROWS, COLUMNS, CHANNELS)
        )[0]
        gaussians = [
            torch.exp(-((grid_x - 32 * COLUMNS * x) ** 2 + (grid_y - 32 * ROWS * y) ** 2) / 128) for x, y in points
        ]
        errors.append(((heat_map - torch.stack(gaussians).amax(0)) ** 2).mean())
    return sum(errors) / len(errors)


def make_inputs(weights=(1, 1)):
    """Return a long clip with two tips and a short clip with one. Some frames have no tips, and two tips share a location."""
    rng = np.random.default_rng(0)
    tips = [rng.random(shape, np.float32) for shape in ((7, 2, 2), (4, 1, 2))]
    tips[0][1], tips[0][2, 0], tips[0][3, 1], tips[1][0] = np.nan, np.nan, tips[0][3, 0], np.nan
    maps = [rng.standard_normal((len(points), ROWS, COLUMNS, CHANNELS), np.float32) for points in tips]
    return [NetworkInput(SkillExample(None, None, tips[i], bool(i), weights[i]), maps[i], tips[i]) for i in range(2)]


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("name", CLIP_MODELS)
def test_loss_and_gradients_of_a_padded_batch_match_the_equations(name, scaled):
    torch.manual_seed(0)
    network, batch, expected = ClipNetwork(CLIP_MODELS[name], CHANNELS, WIDTH, scaled), make_inputs((3, 0.5)), 0
    for item in batch:
        clip = torch.from_numpy(item.inputs)
        logit, maps = run_reference_network(network, clip)
        expected -= item.example.weight * torch.log(logit.sigmoid() if item.example.target else 1 - logit.sigmoid()) / 2
        if network.architecture.supervision:
            expected += 0.5 * compute_reference_tip_loss(network, clip, maps, item.tips) / 2  # 3.7
    actual = compute_skill_loss(network, batch, tip_weight=0.5)["loss"]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, list(network.parameters())) for loss in (actual, expected)))


def test_padded_temporal_network_matches_the_equations():
    torch.manual_seed(0)
    network, features = TemporalNetwork(CHANNELS, WIDTH), torch.randn(1, 30, CHANNELS)
    h = c = torch.zeros(WIDTH)
    states = []
    for x in features[0, :9]:
        h, c = step_lstm(network.lstm, x, h, c)
        states.append(h)
    assert_close(
        network(features, torch.tensor([9])).logits,
        network.head(compute_reference_temporal_attention(states, math.sqrt(WIDTH))),
    )


@pytest.mark.parametrize("name", CLIP_MODELS)
@pytest.mark.parametrize("length", [1, 5])
def test_padding_does_not_change_logits(name, length):
    torch.manual_seed(0)
    network, maps = ClipNetwork(CLIP_MODELS[name], CHANNELS, WIDTH), torch.randn(2, 12, ROWS, COLUMNS, CHANNELS)
    maps[1, length:] *= 1000
    batched, unpadded = network(maps, torch.tensor([12, length])), network(maps[1:, :length], torch.tensor([length]))
    assert_close(batched.logits[1:], unpadded.logits)
    assert batched.temporal is None or not batched.temporal[1, length:].any()


@pytest.mark.parametrize("name", ["aggregation", "multitask"])
def test_batch_without_tips_has_zero_tip_loss_and_finite_gradients(name):
    network, maps = ClipNetwork(CLIP_MODELS[name], CHANNELS, WIDTH), torch.randn(1, 3, ROWS, COLUMNS, CHANNELS)
    output = network(maps, torch.tensor([3]))
    loss = compute_tip_loss(network, maps, output, torch.full((1, 3, 1, 2), torch.nan))
    (loss + output.logits).sum().backward()
    assert loss.item() == 0 and all(weight.grad.isfinite().all() for weight in network.parameters())
