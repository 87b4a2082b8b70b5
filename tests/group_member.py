"""The script that each rank runs in `test_processes.py`. A single-process run gives the expected results.

python tests/group_member.py COHORT BACKBONE OUT
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

from surgnb import Cohort
from surgnb.cli.main import main
from surgnb.core.progress import get_rank_and_world_size
from surgnb.learn import features, training
from surgnb.learn.backbones import load_backbone
from surgnb.phase.training import finetuning
from surgnb.phase.training.dataset import PhaseDataset
from surgnb.phase.training.trainer import PhaseTrainer
from surgnb.runtime.devices import select_compute
from surgnb.runtime.distributed import BatchShard, init_process_group

cohort_directory, backbone, out = map(Path, sys.argv[1:])
observations = {"written": [], "decoded": [], "trials": [], "validated": []}


def record_calls(owner, name, key, describe):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: observations[key].append(describe(*arguments)) or original(*arguments))


def run_cli(*arguments):
    group.all_gather("wait for the others, as separate commands would")
    try:
        main([*map(str, arguments), "--device", "cpu", "--precision", "fp32"])
    except SystemExit as exit_request:
        assert not exit_request.code


def record_training_step():
    """Record the gradients of an uneven batch and of a single-item batch, and the validation counts."""
    cohort = Cohort.open(cohort_directory)
    examples = PhaseDataset(cohort, cohort.rate, cohort.phase_names).load_frame_examples(
        list(cohort.sources)[:3], (32, 32)
    )
    torch.manual_seed(0)
    network = finetuning.FrameNetwork(load_backbone(backbone), 5, 2).train()
    batches = finetuning.clip_batches(examples, 1, 7, np.random.default_rng(0))
    accumulator = training.GradientAccumulator(
        network, partial(finetuning.frame_loss, network, torch.arange(1.0, 6)), compute, group
    )
    for name, batch in {
        "gradient": batches[0],
        "single-item gradient": BatchShard.from_batch(batches[1].items[:1]),
    }.items():
        accumulator(batch)
        observations[name] = [weight.grad.clone() for weight in network.parameters()]
    record_calls(finetuning, "pictures_of", "validated", len)
    observations["counts"] = finetuning.validation_counts(network.eval(), batches, compute, group)
    observations["validated"], observations["labelled"] = (
        [sum(observations["validated"])],
        sum((example.labels >= 0).sum() for example in examples),
    )


compute = select_compute("cpu", "fp32")
group = init_process_group(compute)
record_calls(Path, "replace", "written", lambda _, path: str(path))
record_calls(features, "map_decoded_batches", "decoded", lambda source, *_: source.path.name)

run_cli("extract", cohort_directory, "--backbone", backbone)
observations["extracted"] = list(observations["decoded"])
record_training_step()
common_options = "--backbone", backbone, "--epochs", 2
run_cli(
    "phase", "train", cohort_directory, *common_options, "--finetune", "--finetune-epochs", 1, "--out", out / "model"
)
run_cli("phase", "predict", out / "model", cohort_directory, "--out", out / "results")
record_calls(PhaseTrainer, "train_fold", "trials", lambda _, fold, settings: (fold.val, settings.model))
run_cli(
    "phase",
    "compare",
    cohort_directory,
    *common_options,
    "--models",
    "frame,lstm",
    "--folds",
    2,
    "--out",
    out / "phases",
)
run_cli(
    "skill",
    "compare",
    cohort_directory,
    *common_options,
    "--models",
    "no-spatial",
    "--folds",
    2,
    "--out",
    out / "skills",
)
run_cli("skill", "train", cohort_directory, *common_options, "--out", out / "skill-model")
torch.save(observations, out / f"rank{get_rank_and_world_size()[0]}.pt")
