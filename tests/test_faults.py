"""Fault tolerance: killed processes, full disks, shared caches, low memory, and files that could execute code."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from surgnb import Cohort, InputError, PhaseRecognizer, SkillAssessor
from surgnb.core import files
from surgnb.learn import training
from surgnb.learn.backbones import Backbone, BackboneSpec, save_backbone
from surgnb.phase.training.finetuning import FrameNetwork
from surgnb.skill.models.clip_network import ClipNetwork
from surgnb.video.codec.encoder import write_video

SURGNB = Path(sys.executable).with_name("surgnb")

KILLED_TRAINING_SCRIPT = """
import os, signal, sys
from surgnb.cli.main import main
from surgnb.learn import training

State = training.TrainingState
training.CHECKPOINT_SECONDS, finish = 0, State.finish_epoch
State.finish_epoch = lambda run, record: os.kill(os.getpid(), signal.SIGKILL) if len(run.history) == 3 else finish(run, record)
main(sys.argv[1:])
"""


def test_killed_training_resumes_to_identical_model(surgnb, feature_cohort, tmp_path, empty_cache):
    command = ["phase", "train", str(feature_cohort()), "--epochs", "6", "--device", "cpu", "--out"]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_TRAINING_SCRIPT, *command, tmp_path / "resumed"]).returncode == -9
    )
    assert not (tmp_path / "resumed").exists()
    assert "Resuming from epoch 3" in surgnb(*command, tmp_path / "resumed").err
    assert "Resuming from" not in surgnb(*command, tmp_path / "whole").err
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_finished_stages_are_not_repeated_after_interrupt(operations, tiny_backbone, empty_cache, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    settings, stages = {"backbone": tiny_backbone, "finetune": True, "finetune_epochs": 1, "epochs": 2}, []

    def interrupt_offline_stage(metrics):
        if metrics["stage"] == "Training for hindsight":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), training.register_epoch_callback(interrupt_offline_stage):
        PhaseRecognizer(**settings, device="cpu").fit(operations)
    with training.register_epoch_callback(lambda metrics: stages.append((metrics["stage"], metrics["epoch"]))):
        resumed = PhaseRecognizer(**settings, device="cpu").fit(operations)
    assert stages == [("Training for hindsight", 2)]
    assert not [path for path in empty_cache.glob("checkpoints/*") if not path.suffix]
    uninterrupted, recording = (
        PhaseRecognizer(**settings, device="cpu").fit(operations),
        operations / "videos/case06.mp4",
    )
    np.testing.assert_array_equal(
        *(recognizer.predict(recording, hindsight=True).probabilities for recognizer in (resumed, uninterrupted))
    )


def test_label_change_invalidates_checkpoint(feature_cohort, empty_cache, monkeypatch, capsys):
    directory, finish = feature_cohort(), training.TrainingState.finish_epoch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "CHECKPOINT_SECONDS", 0)
        patch.setattr(
            training.TrainingState, "finish_epoch", lambda run, metrics: 1 / 0 if run.history else finish(run, metrics)
        )
        PhaseRecognizer(epochs=3).fit(Cohort.open(directory))
    (directory / "phases.csv").write_text((directory / "phases.csv").read_text().replace("v2,Open,0", "v2,Open,2"))
    PhaseRecognizer(epochs=3).fit(Cohort.open(directory))
    assert "Resuming from" not in capsys.readouterr().err


def run_with_resource_limit(resource_name, limit, *command):
    """Run the command line with the `resource_name` rlimit set to `limit`. FSIZE simulates a full disk."""
    code = f"import resource, surgnb.cli.main as cli; resource.setrlimit(resource.RLIMIT_{resource_name}, ({limit}, {limit})); cli.main()"
    return subprocess.run([sys.executable, "-B", "-c", code, *map(str, command)], capture_output=True, text=True)


def test_full_disk_preserves_existing_model(surgnb, feature_cohort, tmp_path):
    command = ["phase", "train", feature_cohort(), "--epochs", 1, "--out", tmp_path / "model", "--force"]
    surgnb(*command)
    before = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    process = run_with_resource_limit("FSIZE", 20_000, *command, "--seed", 1)
    assert process.returncode == 2 and "Traceback" not in process.stderr
    assert {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()} == before


def test_partially_written_results_are_rejected(surgnb, feature_cohort, tmp_path, monkeypatch):
    cohort, out, rename = feature_cohort(), tmp_path / "out", Path.replace
    surgnb("phase", "train", cohort, "--epochs", 1, "--out", tmp_path / "model")
    predict = ["phase", "predict", tmp_path / "model", cohort, "--split", "test", "--out", out]
    for allowed in range(1, 100):
        remaining_renames = iter(range(allowed))

        def replace_until_disk_full(temporary_path, path, remaining_renames=remaining_renames):
            if next(remaining_renames, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return rename(temporary_path, path)

        with monkeypatch.context() as patch:
            patch.setattr(files.Path, "replace", replace_until_disk_full)
            outcome = surgnb(*predict, *["--hindsight"] * (allowed % 2))
        if outcome.status == 0:
            break
        assert outcome.refused("No space left")
        assert surgnb("phase", "evaluate", out, cohort).refused("did not finish" if out.exists() else "no such file")
    assert allowed > 5 and surgnb("phase", "evaluate", out, cohort).status == 0 and not list(out.rglob(".*"))


def test_concurrent_processes_share_cache(operations, tiny_backbone, empty_cache):
    command = [SURGNB, "extract", operations, "--backbone", tiny_backbone]
    first, second = (
        process.communicate()[0]
        for process in [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    )
    assert first == second and len(first.splitlines()) == len(list(empty_cache.glob("features/*.npy"))) == 6


def test_large_cohort_stays_under_open_file_limit(tiny_backbone, tmp_path):
    for index in range(90):
        noise = np.random.default_rng(index).integers(256, size=(4, 4, 4, 3), dtype=np.uint8)
        write_video(tmp_path / f"cohort/v{index}.mp4", noise.repeat(12, 1).repeat(12, 2), 1)
    (tmp_path / "cohort/phases.csv").write_text(
        "video,phase,start\n" + "".join(f"v{n},A,0\nv{n},B,2\n" for n in range(90))
    )
    command = [
        "phase",
        "train",
        tmp_path / "cohort",
        "--backbone",
        tiny_backbone,
        "--epochs",
        1,
        "--out",
        tmp_path / "model",
    ]
    assert run_with_resource_limit("NOFILE", 64, *command).returncode == 0


def test_duplicate_across_splits_is_rejected(feature_cohort):
    directory = feature_cohort()
    shutil.copy(directory / "features/v0.npy", directory / "features/v3.npy")
    with pytest.raises(InputError, match=r"v0 \(train\) and v3 \(test\) are the same recording"):
        PhaseRecognizer().fit(Cohort.open(directory))


def test_nan_features_are_rejected(feature_cohort):
    directory = feature_cohort()
    np.save(directory / "features/v1.npy", np.where(np.arange(30)[:, None] == 7, np.nan, np.ones((30, 3))))
    with pytest.raises(InputError, match=r"v1\.npy: row 7 contains NaN"):
        PhaseRecognizer().fit(Cohort.open(directory))


class FileCreatingPickle:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_does_not_execute_pickles(feature_cohort, tmp_path, empty_cache, monkeypatch):
    directory, marker = feature_cohort(), tmp_path / "ran"
    monkeypatch.setattr(training, "compute_digest", lambda *_: "planted")
    torch.save(FileCreatingPickle(marker), training.get_cache_directory("checkpoints") / "planted")
    assert PhaseRecognizer(epochs=1).fit(Cohort.open(directory)).model.history["phases"]

    np.save(directory / "features/v0.npy", np.array([FileCreatingPickle(marker)]))
    (directory / "features/v1.npy").write_bytes(pickle.dumps(FileCreatingPickle(marker)))
    with pytest.raises(InputError, match=r"v0\.npy: is not a plain NumPy array.*\n.*v1\.npy"):
        Cohort.open(directory)
    assert not marker.exists()


def test_offline_download_error_suggests_fix(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    process = subprocess.run(
        [SURGNB, "download", "resnet18.a1_in1k", "--out", tmp_path / "out"], env=offline, capture_output=True, text=True
    )
    assert process.returncode == 2 and "--backbone DIR" in process.stderr and "Traceback" not in process.stderr


def test_too_many_phases_are_rejected(feature_cohort):
    directory = feature_cohort()
    (directory / "phases.csv").write_text("video,phase,start\n" + "".join(f"v0,p{n},{n / 50}\n" for n in range(1001)))
    with pytest.raises(InputError, match="over 1000 different phases"):
        Cohort.open(directory)


def limit_batch_size(monkeypatch, module_class, max_batch_size):
    """Make `module_class.forward` raise `OutOfMemoryError` for a batch larger than `max_batch_size`."""
    forward = module_class.forward

    def forward_with_limit(module, batch, *arguments):
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError
        return forward(module, batch, *arguments)

    monkeypatch.setattr(module_class, "forward", forward_with_limit)


def test_finetuning_with_micro_batches_gives_same_weights(operations, tmp_path, monkeypatch, capsys):
    save_backbone(Backbone(BackboneSpec("tiny", "test_convnext", (32, 32), (0.5,) * 3, (0.25,) * 3)), tmp_path)

    def finetune_backbone():
        recognizer = PhaseRecognizer(
            "frame", backbone=tmp_path, finetune=True, finetune_epochs=1, epochs=1, precision="fp32"
        )
        return recognizer.fit(operations).model.extractor.backbone.state_dict()

    expected = finetune_backbone()
    limit_batch_size(monkeypatch, FrameNetwork, max_batch_size=5)
    torch.testing.assert_close(finetune_backbone(), expected, atol=2e-5, rtol=0)
    assert "split into 4 micro-batches" in capsys.readouterr().err
    limit_batch_size(monkeypatch, FrameNetwork, max_batch_size=0)
    with pytest.raises(InputError, match="too small for even one"):
        finetune_backbone()


def test_skill_training_with_micro_batches_gives_same_weights(operations, tiny_backbone, monkeypatch):
    def train_network():
        assessor = SkillAssessor(backbone=tiny_backbone, width=4, clip=8, epochs=2, dropout=0.0, precision="fp32")
        return assessor.fit(operations).model.network.state_dict()

    expected = train_network()
    limit_batch_size(monkeypatch, ClipNetwork, max_batch_size=1)
    torch.testing.assert_close(train_network(), expected, atol=1e-4, rtol=0)
