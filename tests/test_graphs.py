"""Padding and CUDA graphs change no loss and no gradient.

Without a GPU, a trace replaces the graph. It too runs Python only once, and rejects operations that a graph cannot capture.
"""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from surgnb.learn.backbones import load_backbone
from surgnb.learn.features import FeatureExtractor
from surgnb.learn.group_drsl import SiteWeights
from surgnb.phase.inference.streaming import PhaseStream
from surgnb.phase.training.frame_classifier import PhaseExample
from surgnb.phase.training.registry import MODELS, make_settings
from surgnb.phase.training.temporal import SequenceClassifier, compute_video_losses, fit_classifier, pad_video
from surgnb.runtime.cuda_graphs import GraphedFunction
from surgnb.runtime.devices import ComputeConfig
from surgnb.runtime.distributed import BatchShard
from surgnb.skill.models.clip_network import CLIP_MODELS, ClipNetwork
from surgnb.skill.models.video_network import TemporalNetwork
from surgnb.skill.training import dataset as inputs
from surgnb.skill.training.loop import make_training_loss

pytestmark = pytest.mark.filterwarnings("error::surgnb.InputWarning")  # such as the fallback to eager execution
SYNCHRONIZING_OPERATIONS = ("nonzero", "lift_fresh", "_local_scalar_dense", "masked_select", "masked_scatter", "unique")


def trace_function(replay, example_inputs):
    with torch.random.fork_rng([]):
        trace = make_fx(lambda *tensors: replay.function(*tensors))(*[tensor.clone() for tensor in example_inputs])
    assert not [name for name in SYNCHRONIZING_OPERATIONS if name in trace.code]
    return torch.no_grad()(trace)


@pytest.fixture(params=["cpu", "cuda"])
def run_eager_and_graphed(request, monkeypatch):
    """Return a runner that calls a function of a `ComputeConfig` eagerly and with graphs, and checks the number of captures."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    capture, captures = trace_function if request.param == "cpu" else GraphedFunction.capture_graph, []
    monkeypatch.setattr(GraphedFunction, "capture_graph", lambda *arguments: captures.append(1) or capture(*arguments))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM cannot be traced

    for module in "phase.training.temporal", "skill.training.loop":  # short sequences are quick to trace
        monkeypatch.setattr(f"surgnb.{module}.get_padded_length", lambda length: -(-length // 9) * 9)

    def run_function(function, graph_count):
        results = []
        for replays in False, True:
            monkeypatch.setattr(ComputeConfig, "uses_cuda_graphs", replays)
            torch.manual_seed(0)
            results.append(function(ComputeConfig(torch.device(request.param), torch.float32)))
        assert len(captures) == graph_count
        return results

    return run_function


@pytest.mark.parametrize("length", [1, 63, 64, 65, 300])
@pytest.mark.parametrize("name", MODELS)
def test_padding_preserves_losses_and_gradients(name, length):
    torch.manual_seed(0)
    network = SequenceClassifier(make_settings(name), 5, 3).network.eval()
    video, weights = (torch.randn(length, 5), torch.randint(3, (length,)), torch.rand(length)), torch.rand(4).split(3)
    unpadded, padded = (
        compute_video_losses(network, *example_inputs, *weights) for example_inputs in (video, pad_video(*video))
    )
    assert_close(padded, unpadded, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(losses["loss"], list(network.parameters())) for losses in (padded, unpadded)]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["frame", "lstm", "opera", "opera-plus"])
def test_graphed_phase_training_matches_eager(run_eager_and_graphed, name):
    rng, videos = np.random.default_rng(0), []
    for length, site in zip([5, 7, 9, 11, 8], "aaabb", strict=True):
        labels = np.sort(rng.integers(3, size=length))
        videos.append(PhaseExample(np.eye(3)[labels] + rng.normal(size=(length, 3)), labels, site=site))
    settings = make_settings(name, epochs=3, adapt="weighted-group-drsl", learning_rate=5e-4)

    def train_classifier(compute):
        head, history = fit_classifier(settings, videos, [], 3, compute)
        return head.predict_logits(videos[0].inputs), history

    assert_close(*run_eager_and_graphed(train_classifier, graph_count=2), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("name", [*CLIP_MODELS, "whole-video"])
def test_graphed_skill_gradients_match_eager(run_eager_and_graphed, name):
    rng, network_inputs = np.random.default_rng(0), []
    for index, length in enumerate([7, 4, 9, 2]):
        maps, tips = rng.random((length, 2, 3, 5), np.float32), rng.random((length, 2, 2), np.float32)
        example = inputs.SkillExample(None, None, tips, index % 3 == 0, weight=1 + index)
        network_inputs.append(inputs.NetworkInput(example, maps if name in CLIP_MODELS else maps[:, 0, 0], tips))

    def run_steps(compute):
        network = ClipNetwork(CLIP_MODELS[name], 5, 6) if name in CLIP_MODELS else TemporalNetwork(5, 6)
        sites, results = SiteWeights(list("aaab"), "group-drsl"), []
        loss = make_training_loss(
            network.to(compute.device), [network_input.example for network_input in network_inputs], 0.5, sites, compute
        )
        for batch in network_inputs[:2], network_inputs[2:]:
            losses = loss(BatchShard.from_batch(batch))
            results.append([{name: value.detach() for name, value in losses.items()}, sites.totals])
            results.append(torch.autograd.grad(losses.pop("loss"), list(network.parameters())))
            del losses
            network.head.weight.data += 1
        return results

    assert_close(*run_eager_and_graphed(run_steps, graph_count=int(name != "multitask")), atol=1e-3, rtol=1e-3)


def test_graphed_stream_matches_eager(run_eager_and_graphed, tiny_backbone):
    frames = np.random.default_rng(0).integers(256, size=(4, 30, 40, 3), dtype=np.uint8)

    def predict_stream(compute):
        extractor = FeatureExtractor(load_backbone(tiny_backbone), compute)
        head = SequenceClassifier(make_settings(), extractor.backbone.width, 3).to(compute.device).eval()
        return [step.probabilities for step in PhaseStream(head, extractor, list("abc"), Fraction(1)).follow(frames)]

    assert_close(*run_eager_and_graphed(predict_stream, graph_count=1), atol=1e-4, rtol=1e-4)


def test_capture_failure_falls_back_to_eager(monkeypatch):
    monkeypatch.setattr(GraphedFunction, "capture_graph", trace_function)
    replay = GraphedFunction(lambda x: x * x.sum().item())
    with pytest.warns(match="without a CUDA graph"):
        assert replay(torch.ones(2)).tolist() == [2, 2]
    assert replay(2 * torch.ones(2)).tolist() == [8, 8]


def test_incorrect_replay_falls_back_to_eager(monkeypatch):
    monkeypatch.setattr(
        GraphedFunction, "capture_graph", lambda replay, example_inputs: lambda x: {"loss": x.sum(), "gradient": 0 * x}
    )
    replay = GraphedFunction(lambda x: {"loss": x.sum(), "gradient": x / 1000})
    with pytest.warns(match="without a CUDA graph"):
        assert_close(replay(torch.ones(2))["gradient"], torch.full((2,), 0.001))
    assert_close(replay(torch.ones(2))["gradient"], torch.full((2,), 0.001))


def test_capture_failure_discards_all_graphs(monkeypatch):
    valid_tokens = []

    def capture(replay, example_inputs):
        if len(example_inputs[0]) == 3:
            valid_tokens.clear()  # the failed graph frees the shared workspace
            raise RuntimeError("out of memory")
        valid_tokens.append(token := object())
        return lambda x: -x if token in valid_tokens else torch.full_like(x, torch.nan)

    monkeypatch.setattr(GraphedFunction, "capture_graph", capture)
    replays = GraphedFunction(torch.neg), GraphedFunction(torch.neg)
    assert [replay(torch.ones(2)).tolist() for replay in replays] == [[-1, -1]] * 2
    with pytest.warns(match="without a CUDA graph"):
        replays[0](torch.ones(3))
    assert [replay(torch.ones(2)).tolist() for replay in replays] == [[-1, -1]] * 2


def test_dropout_passes_replay_validation(run_eager_and_graphed):
    def apply_dropout(compute):
        step = GraphedFunction(torch.nn.Dropout()) if compute.uses_cuda_graphs else torch.nn.Dropout()
        outputs = [step(torch.ones(4000, device=compute.device)).clone() for _ in range(2)]
        assert not torch.equal(*outputs)
        return [output.mean() for output in outputs]

    assert_close(*run_eager_and_graphed(apply_dropout, graph_count=1), atol=0.15, rtol=0)
