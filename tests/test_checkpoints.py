"""Published surgical checkpoints, as random weights in their layouts. Smaller architectures replace the largest ones."""

import re
from argparse import Namespace
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from timm.models import metaformer
from torch import nn
from torch.testing import assert_close

from surgnb import InputError, PhaseRecognizer
from surgnb.learn import checkpoints
from surgnb.learn.backbones import load_backbone, save_backbone, to_feature_map_backbone
from surgnb.runtime.inference import make_probe_image

LAYOUTS = {layout.name: layout for layout in checkpoints.CHECKPOINT_LAYOUTS}
SMALL_ARCHITECTURES = {"LemonFM": "convnext_tiny", "EndoViT": "vit_tiny_patch16_224", "SelfSupSurg": "resnet18"}
IMAGE = make_probe_image((224, 224), torch.device("cpu"))


@pytest.fixture(autouse=True)
def use_small_architectures(monkeypatch):
    layouts = [
        replace(layout, architecture=SMALL_ARCHITECTURES.get(name, layout.architecture))
        for name, layout in LAYOUTS.items()
    ]
    monkeypatch.setattr(checkpoints, "CHECKPOINT_LAYOUTS", layouts)
    torch.manual_seed(0)


def make_lemonfm():
    network = torchvision.models.convnext_tiny(layer_scale=0.3)
    network.classifier[2] = nn.Identity()
    teacher = network.state_dict(prefix="backbone.") | {"head.mlp.0.weight": torch.zeros(2, 2)}
    return network, {"teacher": teacher, "epoch": 60, "args": Namespace(arch="convnext_large")}


def make_endovit():
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0)
    return network, {
        "model": network.state_dict() | {"mask_token": torch.zeros(2), "decoder_embed.bias": torch.zeros(2)}
    }


def make_surgenet_dino():
    network = timm.create_model("vit_small_patch16_224.dino", num_classes=0)
    return network, network.state_dict()


def make_surgenet_xl():
    network, state_dict = timm.create_model("caformer_s18", num_classes=0), {}
    for name, module in list(network.named_modules()):
        if isinstance(module, metaformer.StarReLU):
            network.set_submodule(name, nn.ReLU())
    for key, tensor in network.state_dict().items():
        original_key = key.replace("stem.norm", "stem.post_norm").replace("downsample.norm", "downsample.pre_norm")
        original_key = re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", original_key)
        original_key = original_key.replace("stem", "downsample_layers.0").replace("blocks.", "").removeprefix("head.")
        state_dict[original_key] = tensor.squeeze()
    assert_close(
        metaformer.checkpoint_filter_fn(state_dict, network), dict(network.state_dict())
    )  # timm reads the original names too
    return network, state_dict


def make_selfsupsurg():
    network = torchvision.models.resnet18()
    network.fc = nn.Identity()
    model = {"trunk": network.state_dict(prefix="_feature_blocks."), "heads": {"0.clf.0.weight": torch.zeros(2)}}
    return network, {"classy_state_dict": {"base_model": {"model": model}}}


@pytest.mark.parametrize(
    ("name", "make_checkpoint", "suffix", "licence"),
    [
        ("LemonFM", make_lemonfm, ".pth", "Apache-2.0"),
        ("EndoViT", make_endovit, ".bin", "Apache-2.0"),
        ("SurgeNetDINO", make_surgenet_dino, ".pt", "CC BY-NC-SA"),
        ("SurgeNetXL", make_surgenet_xl, ".pth", "CC BY-NC-SA"),
        ("SelfSupSurg", make_selfsupsurg, ".torch", "CC BY-NC-SA"),
    ],
)
@torch.no_grad()
def test_checkpoint_features_match_the_original_network(name, make_checkpoint, suffix, licence, tmp_path, capsys):
    network, content = make_checkpoint()
    torch.save(content, path := tmp_path / f"weights{suffix}")
    backbone = load_backbone(path)
    assert re.search(f"layout of {name}.*{licence}", capsys.readouterr().err)
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    if name == "EndoViT":
        mean, std = [0.3464, 0.2280, 0.2228], [0.2520, 0.2128, 0.2093]
    expected = network.eval()(torchvision.transforms.Normalize(mean, std)(IMAGE.permute(0, 3, 1, 2) / 255))
    assert_close(backbone(IMAGE), expected, atol=1e-3, rtol=1e-3)
    assert to_feature_map_backbone(backbone)(IMAGE).shape[-1] == backbone.width
    save_backbone(backbone, tmp_path / "backbone")
    assert torch.equal(load_backbone(tmp_path / "backbone")(IMAGE), backbone(IMAGE))


@pytest.mark.parametrize(
    ("name", "prefix", "torchvision_name"),
    [("LemonFM", "backbone.", "convnext_large"), ("SelfSupSurg", "_feature_blocks.", "resnet50")],
)
def test_full_size_keys_and_shapes_match_timm(name, prefix, torchvision_name):
    with torch.device("meta"):
        state_dict = torchvision.models.get_model(torchvision_name).state_dict(prefix=prefix)
        expected = timm.create_model(LAYOUTS[name].architecture, num_classes=0).state_dict()
    weights = checkpoints.match_shapes(checkpoints.convert_state_dict(state_dict, LAYOUTS[name]), expected)
    assert {key: tensor.shape for key, tensor in weights.items()} == {
        key: tensor.shape for key, tensor in expected.items()
    }


def test_model_trained_on_a_checkpoint_loads_without_the_file(operations, tmp_path):
    torch.save(make_surgenet_xl()[1], path := tmp_path / "weights.pth")
    recognizer = PhaseRecognizer("frame", backbone=str(path), epochs=1, rate="1/4", precision="fp32").fit(operations)
    recognizer.save(tmp_path / "model")
    path.unlink()
    loaded = PhaseRecognizer.load(tmp_path / "model", precision="fp32")
    assert torch.equal(loaded.model.extractor.backbone(IMAGE), recognizer.model.extractor.backbone(IMAGE))
    assert_close(*(model.predict(operations / "videos/case06.mp4").probabilities for model in (loaded, recognizer)))
    assert str(tmp_path) not in (tmp_path / "model/config.json").read_text()


class CodeOnUnpickling:
    def __reduce__(self):
        return print, ("executed",)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ({"encoder.weight": torch.zeros(1)}, "unknown_checkpoint_layout"),
        ({"model": [1], "teacher": None}, "unknown_checkpoint_layout"),
        (torch.zeros(1), "unknown_checkpoint_layout"),
        ({"model": {"cls_token": torch.zeros(1, 1, 192)}}, "weights_mismatch"),
        ({"teacher": CodeOnUnpickling()}, "unsafe_checkpoint"),
        (b"<html>Sign in</html>", "unreadable_checkpoint"),
        (b"", "unreadable_checkpoint"),
        (None, "unreadable_checkpoint"),
    ],
)
def test_invalid_checkpoint_is_rejected(content, code, tmp_path, capsys):
    path = tmp_path / "weights.pth"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        torch.save(content, path)
    with pytest.raises(InputError, match=r"weights\.pth") as raised:
        load_backbone(path)
    assert raised.value.code == code and capsys.readouterr() == ("", "")
