import json
import shutil
import socket
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numbered_videos import write
from PIL import Image

from surgnb import Cohort, InputError, PhaseRecognizer, read_frames
from surgnb.learn.backbones import DEFAULT_BACKBONE, PAPER_BACKBONE, SMALL_BACKBONE, load_backbone
from surgnb.learn.features import FeatureExtractor
from surgnb.phase.attention import compute_frame_attention
from surgnb.phase.comparison import compare
from surgnb.phase.training import stages
from surgnb.phase.training.frame_classifier import PhaseExample
from surgnb.phase.training.registry import make_settings
from surgnb.phase.training.temporal import fit_classifier
from surgnb.runtime.devices import ComputeConfig, get_half_dtype, select_compute
from surgnb.video.loader import resize_frame
from surgnb.video.sources import open_source


@pytest.fixture(scope="module", params=["frame", "lstm", "mtrcnet", "tecno", "opera", "opera-plus"])
def recognizer(request, operations, tiny_backbone):
    return PhaseRecognizer(request.param, backbone=tiny_backbone, epochs=2, precision="fp32").fit(
        Cohort.open(operations)
    )


@pytest.fixture
def recording(operations):
    return operations / "videos/case06.mp4"


def write_frame_directory(directory, frames):
    directory.mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


def test_prediction_is_causal_in_input_frames(recognizer, recording, tmp_path):
    frames = [frame for _, frame in read_frames(recording)]
    other = frames[:17] + [255 - frame for frame in frames[17:]]
    whole, changed, truncated = (
        recognizer.predict(write_frame_directory(tmp_path / name, images), fps=1).probabilities
        for name, images in {"whole": frames, "changed": other, "cut": frames[:17]}.items()
    )
    np.testing.assert_array_equal(changed[:17], whole[:17])
    np.testing.assert_allclose(truncated, whole[:17], atol=1e-4)
    assert not np.array_equal(changed[17:], whole[17:])


def test_streaming_equals_batch(recognizer, recording):
    stream = recognizer.stream()
    steps = [stream.step(frame) for _, frame in read_frames(recording, rate=1)]
    np.testing.assert_allclose(
        [step.probabilities for step in steps], recognizer.predict(recording).probabilities, atol=1e-4, rtol=0
    )


def test_saved_model_predicts_identically_without_network_access(
    recognizer, recording, tmp_path, empty_cache, monkeypatch
):
    before = recognizer.predict(recording)
    recognizer.save(tmp_path / "model")
    shutil.rmtree(empty_cache)
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("loading used the network"))
    after = PhaseRecognizer.load(tmp_path / "model", precision="fp32").predict(recording)
    np.testing.assert_array_equal(after.probabilities, before.probabilities)
    pd.testing.assert_frame_equal(after.key_frames(), before.key_frames())
    config = (tmp_path / "model/config.json").read_text()
    assert "case0" not in config and str(tmp_path.parent) not in config


def test_regularizer_reduces_attention_on_misclassified_frames():
    rng, bad = np.random.default_rng(0), np.arange(80) % 4 == 1
    labels = np.repeat([0, 1], 40)

    def sample_operation():
        features = np.stack([np.where(bad, 1 - labels, labels), bad], axis=1) + 0.05 * rng.normal(size=(80, 2))
        return PhaseExample(features.astype(np.float32), labels)

    training, test, attention_fractions = [sample_operation() for _ in range(4)], sample_operation(), []
    for weight in 0.0, 1.0:
        classifier, history = fit_classifier(
            make_settings("opera", layers=2, regularizer=weight, epochs=25), training, [], 2, select_compute("cpu")
        )
        with torch.no_grad():
            frame_attention = compute_frame_attention(
                *classifier.network.layers[0].project_qkv(
                    classifier.network.embed_features(classifier.prepare_inputs(test.inputs))[0]
                )[:2]
            )
        attention_fractions.append((frame_attention[bad].sum() / frame_attention.sum()).item())
    assert attention_fractions[1] < 0.05 < attention_fractions[0] and history[0]["cee"] > 0.1


@pytest.mark.parametrize("name", [PAPER_BACKBONE, SMALL_BACKBONE])
def test_half_precision_features_agree_with_fp32(name, recording):
    backbone, frames = load_backbone(name), [frame for _, frame in read_frames(recording, rate="1/10")]
    half = FeatureExtractor(backbone, ComputeConfig(torch.device("cpu"), torch.bfloat16)).embed_images(frames)
    with torch.no_grad():
        expected = backbone(torch.tensor(np.stack([resize_frame(frame, backbone.size) for frame in frames])))
    assert torch.cosine_similarity(torch.tensor(half), expected).min() >= 0.999


def test_half_precision_error_is_small_on_real_frames(data):
    source, backbone = open_source(min(data.glob("cholec80-frames/frames/*")), fps=25), load_backbone(DEFAULT_BACKBONE)
    frames = list(source.read(source.get_sample_times()[::60][:8]))
    half, exact = (
        FeatureExtractor(backbone, ComputeConfig(torch.device("cpu"), dtype)).embed_images(frames)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert np.sqrt(np.square(half - exact).mean() / exact.var(0).mean()) < 0.02  # bfloat16 in all layers gives 0.05


def test_parallel_chunk_decoding_returns_identical_features(tiny_backbone, tmp_path, empty_cache, monkeypatch):
    source = open_source(write(tmp_path / "a.mp4", range(300), fps=2, options={"g": "11"}))
    extractor, times = (
        FeatureExtractor(load_backbone(tiny_backbone), select_compute("cpu", "fp32")),
        source.get_sample_times(2),
    )
    expected = extractor.embed_images(list(source.read(times)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("surgnb.video.loader.MAX_CHUNK_SIZE", 70)
    assert source.is_seekable
    np.testing.assert_allclose(extractor.extract_features(source, times), expected, atol=1e-5)


def test_cpu_without_bf16_uses_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "bf16": True})
    assert get_half_dtype(torch.device("cpu")) == get_half_dtype(torch.device("mps")) == torch.float32


def test_out_of_memory_error_halves_batch_size(tiny_backbone, recording):
    extractor, frames = (
        FeatureExtractor(load_backbone(tiny_backbone), select_compute("cpu", "fp32")),
        [f for _, f in read_frames(recording)][:7],
    )
    expected = extractor.embed_images(frames)

    def raise_out_of_memory(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    extractor.inference_network.register_forward_pre_hook(raise_out_of_memory)
    np.testing.assert_allclose(extractor.embed_images(frames), expected, atol=1e-5)


def get_state_dict(recognizer):
    return recognizer.model.network.state_dict()


def test_test_split_does_not_affect_trained_weights(feature_cohort):
    directory = feature_cohort(["train"] * 4 + ["test"])
    first = PhaseRecognizer(epochs=3).fit(Cohort.open(directory))
    np.save(directory / "features/v4.npy", np.full((30, 3), 100.0))
    (directory / "phases.csv").write_text((directory / "phases.csv").read_text().replace("v4,Cut", "v4,Open"))
    torch.testing.assert_close(
        get_state_dict(PhaseRecognizer(epochs=3).fit(Cohort.open(directory))), get_state_dict(first), atol=0, rtol=0
    )
    assert first.model.refitted and not first.predict(directory / "features/v4.npy", fps=1).seen_in_training


def test_explicit_validation_split_is_excluded_from_training(feature_cohort):
    model = PhaseRecognizer(epochs=3).fit(Cohort.open(feature_cohort())).model
    assert not model.refitted and [len(fingerprints) for fingerprints in model.fingerprints.values()] == [2, 1]


def test_comparison_with_eight_phases_and_no_tool_labels(feature_cohort, tmp_path):
    cohort = Cohort.open(feature_cohort([""] * 4, phases=list("HGFEDCBA")))
    with pytest.warns(match="Left out mtrcnet"):
        result = compare(cohort, tmp_path / "out", folds=2, epochs=1, preset="paper")
    assert pd.read_csv(tmp_path / "out/table1.csv").model.tolist() == [
        "opera-6-noreg",
        "opera-6",
        "opera-noreg",
        "opera",
    ]
    assert pd.read_csv(tmp_path / "out/table2.csv").model.tolist() == [
        "frame",
        "lstm",
        "tecno",
        "opera-pe",
        "opera",
        "opera-plus",
    ]
    assert (
        "Protocol: strict" in (tmp_path / "out/table2.md").read_text(encoding="utf-8") and len(result.videos) == 9 * 4
    )


def test_comparison_finetunes_backbone_per_fold_and_resumes(operations, tiny_backbone, tmp_path, monkeypatch):
    cohort, finetuning_calls, finetune_backbone = Cohort.open(operations), [], stages.TrainingContext.finetune_backbone
    cohort = replace(cohort, videos=cohort.videos.assign(split=""))

    def record_finetuning(self, dataset, fold, backbone, *arguments):
        finetuning_calls.append((fold, backbone.hash_weights()))
        if len(finetuning_calls) == 2:
            raise KeyboardInterrupt
        result = finetune_backbone(self, dataset, fold, backbone, *arguments)
        assert result[0].hash_weights() != backbone.hash_weights() and result[1][0]["tools"] > 0
        return result

    monkeypatch.setattr(stages.TrainingContext, "finetune_backbone", record_finetuning)
    options = {
        "models": ["opera", "opera-noreg"],
        "folds": 2,
        "backbone": str(tiny_backbone),
        "finetune": True,
        "finetune_epochs": 1,
        "epochs": 1,
    }
    with pytest.raises(KeyboardInterrupt):
        compare(cohort, tmp_path, **options)
    compare(cohort, tmp_path, **options)
    (first, start), (second, other_start), (resumed, _) = finetuning_calls
    assert second == resumed and start == other_start and set(first.test).isdisjoint(second.test)
    assert all(set(fold.test).isdisjoint(fold.train + fold.val) for fold in (first, second))
    assert all(
        (tmp_path / name).stat().st_size for name in ("figure2.png", "figure3.png", "differences.csv", "index.html")
    )


def test_key_frames_have_maximum_and_minimum_attention_per_phase(phase_model, recording):
    prediction = PhaseRecognizer.load(phase_model).predict(recording)
    for row in prediction.key_frames().itertuples():
        phase_attention = prediction.attention[prediction.phases == row.phase]
        assert prediction.attention[int(row.time)] == (
            phase_attention.max() if row.kind == "highest" else phase_attention.min()
        )
    assert len(prediction.key_frames()) == 2 * len(set(prediction.phases))


def test_feature_cache_is_invalidated_by_changed_inputs_and_corruption(
    tiny_backbone, operations, tmp_path, empty_cache
):
    backbone, path = load_backbone(tiny_backbone), tmp_path / "case.mp4"

    def extract_features(rate=1, precision=torch.float32):
        source = open_source(path)
        return FeatureExtractor(backbone, ComputeConfig(torch.device("cpu"), precision)).extract_features(
            source, source.get_sample_times(rate)
        )

    shutil.copy(operations / "videos/case01.mp4", path)
    first = extract_features()
    assert extract_features().filename == first.filename
    others = [extract_features(rate=2), extract_features(precision=torch.bfloat16)]
    next(backbone.parameters()).data[0] += 0.1
    others.append(extract_features())
    backbone = load_backbone(tiny_backbone)
    shutil.copy(operations / "videos/case02.mp4", path)
    others.append(extract_features())
    assert all(not np.array_equal(other[:10], first[:10]) for other in others)

    shutil.copy(operations / "videos/case01.mp4", path)
    expected, entry = np.array(first), first.filename
    del first
    entry.write_bytes(entry.read_bytes()[:-40])
    np.testing.assert_array_equal(extract_features(), expected)
    assert empty_cache.stat().st_mode & 0o077 == 0


def test_load_rejects_invalid_model_directory(phase_model, tmp_path):
    directory = shutil.copytree(phase_model, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    changes = {
        "format 3": {"format": 3},
        "contains a skill model": {"kind": "skill"},
        "does not describe its weights": {"channels": 3},
    }
    changes["cannot build"] = {"backbone": config["backbone"] | {"arguments": {"pretrained": True}}}
    for message, change in changes.items():
        (directory / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=message):
            PhaseRecognizer.load(directory)
    (directory / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        PhaseRecognizer.load(directory)


def test_strided_ensemble_streaming_equals_batch(tmp_path):
    rng = np.random.default_rng(0)
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", np.repeat([0, 1, 0], 150)[:, None] + 2 * rng.normal(size=(450, 3)))
    labels = pd.DataFrame({"video": list("aaabbb"), "phase": ["Open", "Cut", "Close"] * 2, "start": [0, 150, 300] * 2})
    cohort = Cohort.from_tables(pd.DataFrame({"video": list("ab"), "fps": 1}), labels, folder=tmp_path)
    recognizer = PhaseRecognizer(epochs=4).fit(cohort)
    np.save(tmp_path / "c.npy", features := np.load(tmp_path / "c.npy")[::5][:83])
    steps = list(recognizer.stream().follow(features))
    prediction = recognizer.predict(tmp_path / "c.npy", fps=1)
    assert recognizer.model.network.network.stride == 4 and len(prediction.attention) == 83
    np.testing.assert_allclose([step.probabilities for step in steps], prediction.probabilities, atol=1e-4, rtol=0)


def select_videos(cohort, *names):
    return replace(cohort, videos=cohort.videos.assign(split=np.where(cohort.videos.index.isin(names), "", "unused")))


@pytest.mark.parametrize("videos", [1, 2])
def test_training_with_phase_present_in_only_one_video(videos, operations, tiny_backbone, recording):
    cohort = select_videos(Cohort.open(operations), *["case01", "case02"][:videos])
    is_removed = (cohort.phases.video == "case02") & (cohort.phases.phase == cohort.phase_names[1])
    recognizer = PhaseRecognizer(backbone=tiny_backbone, epochs=2).fit(
        replace(cohort, phases=cohort.phases[~is_removed])
    )
    for hindsight in False, True:
        np.testing.assert_allclose(recognizer.predict(recording, hindsight=hindsight).probabilities.sum(1), 1)
    assert recognizer.model.expected.get("videos") == (2 if videos == 2 else None)
    assert ("Expect an accuracy" in repr(recognizer)) == (videos == 2)


def test_retraining_uses_cached_feature_maps(operations, tiny_backbone, empty_cache, surgnb, monkeypatch):
    cohort = Cohort.open(operations)
    monkeypatch.setattr("surgnb.phase.training.stages.MIN_AUGMENTED_SECONDS", 0)
    surgnb("extract", operations, "--backbone", tiny_backbone)
    with monkeypatch.context() as patch:
        patch.setattr(
            FeatureExtractor, "embed_images", lambda *_: pytest.fail("extract did not cache the feature maps")
        )
        PhaseRecognizer(backbone=tiny_backbone, epochs=1, quick=True).fit(select_videos(cohort, "case01", "case02"))
    PhaseRecognizer(backbone=tiny_backbone, epochs=1).fit(select_videos(cohort, "case01", "case02", "case03"))
    assert len(list(empty_cache.glob("views/*.npy"))) == 3
    monkeypatch.setattr(FeatureExtractor, "embed_images", lambda *_: pytest.fail("the views were not cached"))
    PhaseRecognizer(backbone=tiny_backbone, epochs=1, seed=1).fit(select_videos(cohort, "case01", "case03"))
    other = PhaseRecognizer("tecno", backbone=tiny_backbone, epochs=1, cells=True).fit(
        select_videos(cohort, "case01", "case02")
    )
    assert other.model.network.channels == len(cohort.phase_names) + 2  # the logits of the phases and of two tools


def test_warm_start_with_different_phase_names(feature_cohort, tmp_path):
    source = PhaseRecognizer(epochs=15).fit(directory := feature_cohort(["", "", "", "test"]))
    source.save(tmp_path / "theirs")
    target = feature_cohort([""], ("OPEN", "Incise", "close"), "ours")
    np.save(target / "features/v0.npy", np.load(target / "features/v0.npy") + 0.01)
    start = {
        "init": tmp_path / "theirs",
        "epochs": 1,
        "learning_rate": 1e-6,
    }  # so the target video hardly changes the weights
    PhaseRecognizer(**start).fit(target).save(tmp_path / "model")
    loaded = PhaseRecognizer.load(tmp_path / "model")
    phases = loaded.predict(directory / "features/v3.npy", fps=1).phases
    assert (phases[5], phases[-1]) == ("OPEN", "close") and loaded.model.phase_names == ["OPEN", "Incise", "close"]
    assert loaded.predict(directory / "features/v0.npy", fps=1).seen_in_training
    assert all(tmp_path.name.encode() not in path.read_bytes() for path in (tmp_path / "model").iterdir())
    assert (
        not PhaseRecognizer(**start).fit(directory).model.expected
    )  # the source model was trained on all of these videos
    with pytest.raises(InputError, match="expects 3 features"):
        PhaseRecognizer(**start).fit(feature_cohort([""], list("abcd"), "wider"))


def test_warm_start_copies_backbone_and_spatial_heads(phase_model, operations):
    source = PhaseRecognizer.load(phase_model).model
    target = PhaseRecognizer(init=phase_model, epochs=1).fit(select_videos(Cohort.open(operations), "case06")).model
    assert target.extractor.backbone.hash_weights() == source.extractor.backbone.hash_weights()
    detectors = [model.network.cells.members[0].detectors.weight.flatten() for model in (target, source)]
    assert 0.9 < torch.cosine_similarity(*detectors, dim=0) < 1


def test_single_phase_prediction_is_flagged_as_collapsed(feature_cohort, tmp_path):
    recognizer = PhaseRecognizer(epochs=10).fit(directory := feature_cohort(["", "", "", "test"]))
    np.save(tmp_path / "stuck.npy", np.tile([1.0, 0, 0], (30, 1)))
    with pytest.warns(match="has collapsed"):
        assert recognizer.predict(tmp_path / "stuck.npy", fps=1).collapsed
    assert not recognizer.predict(directory / "features/v3.npy", fps=1).collapsed


def test_tools_are_predicted_and_scored(phase_model, operations, surgnb, tmp_path):
    from sklearn.metrics import average_precision_score

    surgnb("phase", "predict", phase_model, operations, "--split", "test", "--out", tmp_path, "--no-images")
    scores = json.loads(surgnb("phase", "evaluate", tmp_path, operations, "--json").out)
    samples = pd.concat(pd.read_csv(tmp_path / f"samples/{name}.csv") for name in scores["per_video"])
    truth = pd.concat(Cohort.open(operations).tools[name] for name in scores["per_video"])
    expected = [100 * average_precision_score(truth[tool], samples[f"tool: {tool}"]) for tool in ("Hook", "Clipper")]
    assert scores["tool_map"] == pytest.approx(np.mean(expected)) and list(scores["per_tool"]) == ["Hook", "Clipper"]
