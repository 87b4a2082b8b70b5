"""Every backbone source has one interface, and weights of another architecture are rejected."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from surgnb import InputError
from surgnb.learn import backbones
from surgnb.learn.backbones import Backbone, BackboneSpec, load_backbone, save_backbone
from surgnb.learn.features import FeatureExtractor
from surgnb.runtime.devices import ComputeConfig

FORMAT_1 = Path(__file__).with_name("format1")
IMAGES = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def write_backbone_directory(directory, architecture, weights_architecture):
    save_backbone(Backbone(BackboneSpec("random", architecture, (32, 32), (0.5,) * 3, (0.25,) * 3)), directory)
    save_file(timm.create_model(weights_architecture, num_classes=7).state_dict(), directory / "model.safetensors")
    return directory


@pytest.mark.parametrize("pair", [("resnet18", "resnet34"), ("resnet18", "seresnet18"), ("resnet34", "resnet18")])
def test_weights_of_another_architecture_are_rejected(pair, tmp_path):
    with pytest.raises(InputError, match=f"do not fit {pair[0]}"):
        load_backbone(write_backbone_directory(tmp_path, *pair))


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "test_efficientnet"])
def test_classifier_keys_are_ignored(name, tmp_path):
    backbone = load_backbone(write_backbone_directory(tmp_path, name, name))
    assert backbone(IMAGES).shape == (2, backbone.width)


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "hf-hub:timm/test_resnet.r160_in1k"])
def test_cached_weights_load_without_a_hub_request(name, tmp_path):
    repository, commit = tmp_path / "models--timm--test_resnet.r160_in1k", "a" * 40
    snapshot = write_backbone_directory(repository / "snapshots" / commit, "test_resnet", "test_resnet")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    code = f"from surgnb.learn.backbones import *; print(next(load_backbone({name!r}).parameters()).sum().item())"
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "1"}
        output = subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=90)
        unresponsive_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            unresponsive_server.accept()
    assert float(output) == pytest.approx(next(load_backbone(snapshot).parameters()).sum().item(), abs=1e-4)


@pytest.mark.parametrize("task", ["phase", "skill"])
def test_backbone_loads_from_a_model_directory(task, tmp_path):
    stored = load_file(FORMAT_1 / task / "model.safetensors")
    backbone_weights = {key.removeprefix("backbone."): stored[key] for key in stored if key.startswith("backbone.")}
    assert_close(dict(load_backbone(FORMAT_1 / task).state_dict()), backbone_weights)
    weights = shutil.copytree(FORMAT_1 / task, tmp_path / task) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(InputError, match="damaged"):
        load_backbone(tmp_path / task)


class CustomEncoder(nn.Module):
    def __init__(self, pooled=False):
        super().__init__()
        self.pooled, self.layer = pooled, nn.Conv2d(3, 5, 8, stride=8)

    def forward(self, images):
        return self.layer(images).amax((2, 3)) if self.pooled else self.layer(images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pooled", [False, True])
def test_custom_module_extracts_features_and_is_restored(pooled, dtype):
    module = CustomEncoder(pooled)
    backbone = backbones.own_backbone(module, 32, np.full(3, 0.5), [0.25] * 3)
    expected = module((IMAGES.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).detach()
    features = FeatureExtractor(load_backbone(backbone), ComputeConfig(torch.device("cpu"), dtype)).embed_images(
        list(IMAGES.numpy())
    )
    assert_close(torch.tensor(features), expected if pooled else expected.mean((2, 3)), atol=0.05, rtol=0)
    assert module.training

    spec = json.loads(json.dumps(asdict(backbone.spec)))
    with pytest.raises(InputError, match="a custom backbone, CustomEncoder"):
        backbones.restore_backbone(spec)
    restored = backbones.restore_backbone(spec, CustomEncoder(pooled))
    restored.load_state_dict(backbone.state_dict())
    assert restored.hash_weights() == backbone.hash_weights()


def test_weight_hash_depends_on_custom_module_code():
    first, second = CustomEncoder(), CustomEncoder(pooled=True)
    second.load_state_dict(first.state_dict())
    assert load_backbone(first).hash_weights() != load_backbone(second).hash_weights()


def test_feature_map_backbone_requires_spatial_output():
    assert backbones.to_feature_map_backbone(load_backbone(CustomEncoder()), 32)(IMAGES).shape == (2, 4, 4, 5)
    with pytest.raises(InputError, match="returns only pooled vectors"):
        backbones.to_feature_map_backbone(load_backbone(CustomEncoder(pooled=True)), None)


@pytest.mark.parametrize(("module", "cause"), [(nn.Flatten(2), "must return"), (nn.Conv2d(1, 2, 1), "fails on images")])
def test_module_with_invalid_interface_is_rejected(module, cause):
    with pytest.raises(InputError, match=cause):
        load_backbone(module)


def test_transformers_dinov2_error_names_the_timm_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "dinov2_with_registers", "hidden_size": 1024}))
    timm_names = {tmp_path: "vit_large_patch14_reg4_dinov2", "hf-hub:facebook/dinov2-base": "vit_base_patch14_dinov2"}
    for source, timm_name in timm_names.items():
        assert f"{timm_name}.lvd142m" in timm.list_pretrained()
        with pytest.raises(InputError, match=f"{timm_name}.lvd142m"):
            load_backbone(source)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "test_efficientnet"])
def test_layer_fusion_preserves_float32_features(name, tmp_path):
    from surgnb.runtime.inference import FusedLayer, optimize_for_inference

    backbone = load_backbone(write_backbone_directory(tmp_path, name, name)).eval()
    optimized = optimize_for_inference(backbone, IMAGES[:1], torch.float32)
    assert any(isinstance(layer, FusedLayer) for layer in optimized.modules())
    torch.testing.assert_close(optimized(IMAGES), backbone(IMAGES), atol=1e-4, rtol=1e-4)


def test_fusion_failure_is_logged(capsys):
    from surgnb.runtime.inference import optimize_for_inference

    class DataDependentModule(torch.nn.Module):
        def forward(self, images):
            return images.float() if images.sum() > 0 else -images.float()

    torch.testing.assert_close(
        optimize_for_inference(DataDependentModule(), IMAGES[:1], torch.float32)(IMAGES), IMAGES.float()
    )
    assert "cannot be fused" in capsys.readouterr().err
