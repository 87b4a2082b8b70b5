"""Choosing a device and computing on it. A GPU is mocked, except in the tests that need one and skip without it."""

import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numbered_videos import write
from torch import nn
from torch.testing import assert_close

from surgnb import InputError
from surgnb.learn.backbones import SMALL_BACKBONE, load_backbone
from surgnb.learn.features import FeatureExtractor, run_with_batch_backoff
from surgnb.phase.temporal import StatefulLSTM
from surgnb.runtime.devices import ComputeConfig, get_half_dtype, select_compute
from surgnb.runtime.inference import FusedLayer
from surgnb.skill.models.clip_network import CLIP_MODELS, ClipNetwork
from surgnb.skill.models.video_network import TemporalNetwork, forward_single_sequence
from surgnb.video.sources import open_source

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))
MPS = pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's MPS"))
GPU_CAPABILITIES = {"V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "L4": (8, 9), "future": (13, 0)}


@pytest.fixture
def mock_gpus(monkeypatch):
    """Return a function that mocks the named GPUs, and by default torch's standard CUDA architectures."""

    def patch_cuda(*names, builds=("sm_75", "sm_80", "sm_86", "sm_90a", "sm_120")):
        def get_name(device):
            return names[device if isinstance(device, int) else device.index or 0]

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(names))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(builds))
        monkeypatch.setattr(torch.cuda, "get_device_name", get_name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: GPU_CAPABILITIES[get_name(device)])
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    return patch_cuda


@pytest.mark.parametrize("gpu_name", ["V100", "future"])
def test_gpu_without_kernels_is_skipped(mock_gpus, gpu_name):
    mock_gpus(gpu_name)
    with pytest.warns(match=f"no kernels for cuda:0 .{gpu_name}"):
        assert select_compute().device.type == "cpu"
    with pytest.raises(InputError, match="no kernels"):
        select_compute("cuda")
    mock_gpus(gpu_name, "L4")
    with pytest.warns(match="no kernels"):
        assert str(select_compute()) == "cuda:1 (L4) in bfloat16"


@pytest.mark.parametrize("builds", [["sm_80", "compute_120"], ["gfx90a", "gfx1100"]])
def test_gpu_with_ptx_or_rocm_kernels_is_selected(mock_gpus, builds):
    mock_gpus("future", builds=builds)
    assert select_compute().device.type == "cuda"


def test_local_rank_selects_among_usable_gpus(mock_gpus, monkeypatch):
    mock_gpus("A100", "V100", "T4")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(select_compute("cuda")) == "cuda:2 (T4) in float16, training in float32"


@pytest.mark.skipif(os.name == "nt", reason="the mock nvidia-smi is a shell script")
def test_gpu_without_cuda_support_issues_a_warning(mock_gpus, monkeypatch, tmp_path):
    mock_gpus()
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with warnings.catch_warnings(action="error"):
        assert select_compute().device.type == "cpu"
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    with pytest.warns(match="has no CUDA"):
        assert str(select_compute(precision="fp32")) == "the CPU in float32"
    with warnings.catch_warnings(action="error"):
        select_compute("cpu")


def test_fp32_disables_tf32(mock_gpus):
    mock_gpus("A100")
    select_compute("cuda", "fp32")
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("device", [CUDA, MPS])
def test_accelerator_features_match_cpu_features(device, tiny_backbone):
    frames = list(np.random.default_rng(0).integers(256, size=(8, 48, 48, 3), dtype=np.uint8))
    expected, full, half = (
        FeatureExtractor(load_backbone(tiny_backbone), select_compute(*choice)).embed_images(frames)
        for choice in [("cpu", "fp32"), (device, "fp32"), (device, "auto")]
    )
    assert np.linalg.norm(full - expected) < 3e-5 * np.linalg.norm(expected)  # TF32 keeps three digits
    assert np.linalg.norm(half - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.skipif(get_half_dtype(torch.device("cpu")) != torch.bfloat16, reason="needs a CPU with bfloat16")
def test_bfloat16_extractor_uses_fused_layers():
    optimized = FeatureExtractor(
        load_backbone(SMALL_BACKBONE), ComputeConfig(torch.device("cpu"), torch.bfloat16)
    ).inference_network
    assert any(isinstance(module, FusedLayer) for module in optimized.modules())


def build_lstm_model(model_name, device):
    """Return a function from `(1, time, 4)` features to the LSTM states of the model `model_name`, and that model."""
    torch.manual_seed(0)
    if model_name == "phase":
        return (network := StatefulLSTM(4, 8).to(device)), network
    network = TemporalNetwork(4, 8) if model_name == "whole-video" else ClipNetwork(CLIP_MODELS[model_name], 4, 8)

    def compute_states(features):
        inputs = features if model_name == "whole-video" else features[:, :, None, None]
        return network(inputs, torch.tensor([features.shape[1]], device=device)).states

    return compute_states, network.to(device)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("model_name", ["phase", "no-spatial", "whole-video"])
def test_autocast_preserves_lstm_states_and_gradients(model_name, device):
    (compute_states, network), results = build_lstm_model(model_name, device), []
    features = torch.randn(1, 8000, 4, device=device)
    for enabled in False, True:
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            hidden = compute_states(features).float()
        weights = [weight for name, weight in network.named_parameters() if name.endswith("_l0")]
        results.append([hidden, *torch.autograd.grad(hidden.mean(), weights)])
    assert_close(*results)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("model_name", ["phase", "no-spatial", "whole-video"])
def test_lstm_accepts_sequences_over_the_cudnn_limit(model_name, device, monkeypatch):
    features, original_forward = torch.randn(1, 70_000, 4), nn.LSTM.forward
    compute_states, network = build_lstm_model(model_name, device)
    reference = nn.LSTM(4, 8, batch_first=True)
    reference.load_state_dict(getattr(network, "lstm", network).state_dict())
    expected = reference(features)[0]

    def forward_with_cudnn_limit(lstm, inputs, state=None):
        if inputs.shape[1] > 65_535:
            raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
        return original_forward(lstm, inputs, state)

    monkeypatch.setattr(nn.LSTM, "forward", forward_with_cudnn_limit)
    assert_close(compute_states(features.to(device)).cpu(), expected, atol=2e-3, rtol=0)


def test_accelerator_calls_are_serialized(monkeypatch):
    device, active_threads, thread_counts = torch.device("meta"), set(), []

    def record_concurrency(*_):
        active_threads.add(threading.get_ident())
        time.sleep(0.02)
        thread_counts.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return torch.zeros(1)

    class MockNetwork(nn.Linear):
        def forward(self, *_):
            return [record_concurrency()] * 6

    monkeypatch.setattr("surgnb.skill.models.video_network.pad_clips", lambda clips: clips)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(run_with_batch_backoff, record_concurrency, torch.zeros(1), device) for _ in range(6)]
        for _ in range(3):
            forward_single_sequence(MockNetwork(1, 1, device=device), torch.zeros(1))
    assert [call.result().tolist() for call in calls] == [[0]] * 6 and thread_counts == [1] * 9


def test_decoding_threads_resize_frames_before_embedding(tiny_backbone, tmp_path, empty_cache, monkeypatch):
    source, shapes = open_source(write(tmp_path / "a.mp4", range(8), fps=1)), set()
    extractor, embed = (
        FeatureExtractor(load_backbone(tiny_backbone), select_compute("cpu", "fp32")),
        FeatureExtractor.embed_images,
    )

    def record_shapes(self, images):
        shapes.update(image.shape for image in images)
        return embed(self, images)

    monkeypatch.setattr(FeatureExtractor, "embed_images", record_shapes)
    results = extractor.extract_features(source, source.get_sample_times())
    assert shapes == {(48, 48, 3)}
    np.testing.assert_allclose(results, embed(extractor, list(source.read(source.get_sample_times()))), atol=1e-5)
