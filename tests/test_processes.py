"""Two processes on loopback under a launcher, compared with a single process."""

import os
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from surgnb.learn.backbones import Backbone, BackboneSpec, save_backbone

pytestmark = pytest.mark.xdist_group("processes")
BIN = Path(sys.executable).parent
TORCHRUN = [BIN / "torchrun", "--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
TORCHRUN += ["--local-addr", "127.0.0.1"]


def run_command(*command, cache):
    environment = os.environ | {"SURGNB_CACHE": str(cache), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}  # loopback
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600)


@dataclass
class LaunchResult:
    out: Path
    stdout: str
    members: list


@pytest.fixture(scope="module")
def runs(operations, tmp_path_factory):
    """Return the results of group_member.py in a single process and in a group of two."""
    root, results = tmp_path_factory.mktemp("processes"), []
    torch.manual_seed(0)
    save_backbone(Backbone(BackboneSpec("tiny", "test_convnext", (32, 32), (0.5,) * 3, (0.25,) * 3)), root / "backbone")
    for name, launcher in {"alone": [sys.executable], "group": TORCHRUN}.items():
        script, out = Path(__file__).with_name("group_member.py"), root / name
        process = run_command(*launcher, script, operations, root / "backbone", out, cache=out / "cache")
        assert process.returncode == 0, process.stderr
        members = [torch.load(path, weights_only=False) for path in sorted(out.glob("rank*.pt"))]
        results.append(LaunchResult(out, process.stdout.replace(str(out), "OUT"), members))
    return results


def test_distributed_extraction_decodes_each_recording_once(runs):
    single, group = runs
    assert sorted(name for member in group.members for name in member["extracted"]) == single.members[0]["extracted"]
    paths = [line.split("\t")[2].removeprefix("OUT/") for line in group.stdout.splitlines() if "\t" in line]
    assert len(paths) == 6
    for path in paths:
        np.testing.assert_array_equal(np.load(group.out / path), np.load(single.out / path))


@pytest.mark.parametrize("batch", ["gradient", "single-item gradient"])
def test_each_rank_has_the_full_batch_gradient(runs, batch):
    single, group = runs
    assert len(group.members) == 2
    for member in group.members:
        assert_close(member[batch], single.members[0][batch], atol=1e-5, rtol=1e-4)


def test_each_validation_sample_is_counted_once(runs):
    [single], group = runs[0].members, runs[1].members
    assert group[0]["counts"] == group[1]["counts"] == single["counts"] and single["counts"][1] == single["labelled"]
    sample_counts = [member["validated"][0] for member in group]
    assert min(sample_counts) > 0 and sum(sample_counts) == single["labelled"]


@pytest.mark.parametrize("model", ["model", "skill-model"])
def test_distributed_training_matches_single_process(runs, model):
    single, group = (load_file(run.out / model / "model.safetensors") for run in runs)
    trained_keys = [name for name in single if "network" in name or "first" in name]
    assert trained_keys
    assert_close(
        [group[name] for name in trained_keys], [single[name] for name in trained_keys], atol=5e-3, rtol=0
    )  # half of one step of Adam
    assert max((group[name] - single[name]).float().abs().mean() for name in trained_keys) < 1e-3


def test_distributed_comparison_runs_each_trial_once_and_matches_single_process(runs):
    single, group = runs
    assert sorted(trial for member in group.members for trial in member["trials"]) == sorted(
        single.members[0]["trials"]
    )
    for name in "phases/runs.csv", "skills/held-out-scores.csv":
        pd.testing.assert_frame_equal(pd.read_csv(group.out / name), pd.read_csv(single.out / name))


def test_files_are_written_once_and_results_printed_once(runs):
    def count_written_files(run, members):
        paths = [Path(path) for member in members for path in member["written"]]
        relative_paths = [path.relative_to(run.out) for path in paths if path.is_relative_to(run.out)]
        return Counter(
            str(path) for path in relative_paths if path.parts[0] != "cache" and not path.name.startswith(".")
        )

    single, group = runs
    assert count_written_files(group, group.members) == count_written_files(single, single.members)
    assert all("/runs/" in path for path in count_written_files(group, group.members[1:]))
    assert len(group.stdout.splitlines()) == len(single.stdout.splitlines())


def test_accelerate_launches_the_command_line(operations, tiny_backbone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    process = run_command(
        *[
            BIN / "accelerate",
            "launch",
            "--multi_gpu",
            "--num_processes",
            2,
            "--main_process_port",
            port,
            "-m",
            "surgnb",
        ],
        *["phase", "train", operations, "--backbone", tiny_backbone, "--model", "mtrcnet", "--epochs", 1],
        *["--out", tmp_path / "model"],
        cache=tmp_path / "cache",
    )
    assert process.returncode == 0 and process.stdout.count("Saved in") == 1, process.stderr
    assert (tmp_path / "model/model.safetensors").exists()
