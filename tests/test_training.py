"""The training loop's learning rate schedule and weight average follow their formulas, and resume from a checkpoint."""

import numpy as np
import pytest
import torch
from torch import nn

from surgnb.learn import training
from surgnb.learn.group_drsl import SiteWeights
from surgnb.learn.training import OptimizerConfig, TrainingState, train_epoch, train_model
from surgnb.runtime.devices import ComputeConfig
from surgnb.runtime.distributed import GradientAccumulator

CPU = ComputeConfig(torch.device("cpu"), torch.float32)


def make_problem():
    torch.manual_seed(0)
    model = nn.Linear(1, 1, bias=False)
    return model, lambda inputs: {"loss": (model(inputs) - 3).square().mean()}


@pytest.mark.parametrize("cycle", [1, 2, 7, 40])
def test_learning_rate_and_weight_average_match_their_formulas(cycle):
    model, loss = make_problem()
    state = TrainingState(model, OptimizerConfig(1, 0.1, average=0.6, cycle=cycle), SiteWeights([""]))
    accumulator, expected_average = GradientAccumulator(model, loss, CPU), model.weight.item()
    for step in range(cycle + 3):  # past the end of the cycle, the rate stays at 0
        cosine = (1 - np.cos(np.pi * np.interp(step / cycle, [0, 0.15, 1], [0, 1, 2]))) / 2
        expected_rate = 0.1 * (0.04 + 0.96 * cosine if step / cycle < 0.15 else cosine)
        assert state.optimizer.param_groups[0]["lr"] == pytest.approx(expected_rate, abs=1e-12)
        train_epoch(state, accumulator, [torch.ones(1)])
        decay = min(0.6, (step + 1) / (step + 10))
        expected_average = decay * expected_average + (1 - decay) * model.weight.item()
        assert state.validation_model.weight.item() == pytest.approx(expected_average, abs=1e-6)


@pytest.mark.parametrize("settings", [{"cycle": 12, "average": 0.9}, {"plateau": 1, "average": 0.9}])
def test_resumed_run_matches_uninterrupted_run(settings, empty_cache, monkeypatch):
    def train(available_epochs):
        (model, loss), remaining_epochs = make_problem(), iter(range(available_epochs))

        def sample_batches(rng):
            next(remaining_epochs)
            return torch.rand(2, 1)

        config = OptimizerConfig(6, 0.1, **settings)
        return train_model(model, sample_batches, loss, lambda _: 0, config, CPU, "key"), model.weight.item()

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    expected = train(6)
    with pytest.raises(StopIteration):
        train(2)
    assert train(4) == expected
