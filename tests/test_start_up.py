"""Start-up of `phase predict`: restoring the backbone, and avoiding slow imports."""

import subprocess
import sys
import time
import warnings
from dataclasses import asdict

import pytest
import timm
import torch

from surgnb import InputWarning, PhaseRecognizer
from surgnb.core.concurrency import run_in_background
from surgnb.core.errors import issue_warning
from surgnb.learn.backbones import Backbone, BackboneSpec, restore_backbone, to_feature_map_backbone
from surgnb.phase.opera_plus.spatial_heads import FeatureMapExtractor
from surgnb.runtime.devices import ComputeConfig
from surgnb.runtime.inference import make_probe_image

SPEC = BackboneSpec("random", "convnext_tiny", (32, 32), (0.5,) * 3, (0.25,) * 3)


@pytest.fixture(scope="module")
def timm_backbone():
    return Backbone(SPEC, timm.create_model("convnext_tiny", num_classes=0, ls_init_value=0.3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_restored_default_backbone_preserves_features_and_cache_key(timm_backbone, dtype):
    restored, image = restore_backbone(asdict(SPEC)), make_probe_image(SPEC.size, torch.device("cpu"))
    restored.load_state_dict(timm_backbone.state_dict())
    assert torch.equal(to_feature_map_backbone(restored)(image), to_feature_map_backbone(timm_backbone)(image))
    first, second = (
        FeatureMapExtractor(backbone, ComputeConfig(torch.device("cpu"), dtype))
        for backbone in (restored, timm_backbone)
    )
    assert first.key == second.key and (first.embed_images(image.numpy()) == second.embed_images(image.numpy())).all()


def test_default_model_predicts_without_importing_training_or_plotting_libraries(timm_backbone, operations, tmp_path):
    PhaseRecognizer(backbone=timm_backbone, epochs=1, quick=True, rate="1/4").fit(operations).save(tmp_path / "model")
    command = ["phase", "predict", tmp_path / "model", operations / "videos/case06.mp4", "--out", tmp_path / "out"]
    process = subprocess.run([sys.executable, "-X", "importtime", "-m", "surgnb", *command], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.decode().splitlines()}
    assert process.returncode == 0 and "torch" in imported
    assert not imported & {"scipy", "sklearn", "matplotlib", "accelerate"}


def test_background_warning_is_deferred_past_a_warning_filter():
    with (
        pytest.warns(InputWarning, match="a gap"),
        run_in_background(lambda: time.sleep(0.02) or issue_warning("a gap")),
        warnings.catch_warnings(action="ignore"),
    ):
        time.sleep(0.1)


def test_phase_evaluation_does_not_import_sklearn_or_scipy_stats(tmp_path):
    (labels := tmp_path / "phases.csv").write_text("video,phase,start,end\na,Open,0,10\na,Cut,10,20\n")
    code = "import sys; from surgnb.phase.evaluation import evaluate; evaluate(sys.argv[1], sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code, labels], text=True).split()
    assert "pandas" in imported and not {"sklearn", "scipy.stats"} & set(imported)


def test_download_command_writes_nothing_to_stderr(tiny_backbone, tmp_path):
    command = [sys.executable, "-m", "surgnb", "download", tiny_backbone, "--out", tmp_path / "copy"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
