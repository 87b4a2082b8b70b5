"""Fine-tuning under frozen spatial heads, and reuse of a fine-tuned backbone by another model."""

from dataclasses import replace

import numpy as np
import pytest

from surgnb import Cohort, InputError, PhaseRecognizer, read_frames
from surgnb.core.errors import InputWarning
from surgnb.learn.backbones import SMALL_BACKBONE
from surgnb.phase.comparison import compare
from surgnb.phase.training import stages

FINETUNING_VIDEOS = ["case01", "case02", "case03"]


def open_cohort_subset(operations, videos):
    cohort = Cohort.open(operations, only=videos)
    return replace(cohort, videos=cohort.videos.assign(split=""))


@pytest.fixture(scope="module")
def finetuned_model_directory(operations, tiny_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    PhaseRecognizer(backbone=tiny_backbone, finetune=True, epochs=2).fit(
        open_cohort_subset(operations, FINETUNING_VIDEOS)
    ).save(directory)
    return directory


def test_finetuning_preserves_head_weights_and_recalibrates(finetuned_model_directory, operations, tiny_backbone):
    baseline = (
        PhaseRecognizer(backbone=tiny_backbone, epochs=2).fit(open_cohort_subset(operations, FINETUNING_VIDEOS)).model
    )
    model = PhaseRecognizer.load(finetuned_model_directory).model
    assert model.expected["videos"] == 3
    assert not model.network.decoder.calibration.equal(baseline.network.decoder.calibration)
    assert model.extractor.backbone.hash_weights() != baseline.extractor.backbone.hash_weights()
    for parameter, expected in zip(model.network.cells.parameters(), baseline.network.cells.parameters(), strict=True):
        assert parameter.equal(expected)
    card = (finetuned_model_directory / "README.md").read_text(encoding="utf-8")
    assert "was fine-tuned" in card and "measured before fine-tuning" not in card and "tun" not in repr(baseline)


def test_expected_accuracy_equals_validation_accuracy(operations, tiny_backbone):
    cohort = Cohort.open(operations, only=[*FINETUNING_VIDEOS, "case04"])
    cohort = replace(cohort, videos=cohort.videos.assign(split=["train", "train", "train", "val"]))
    recognizer = PhaseRecognizer(backbone=tiny_backbone, finetune=True, epochs=2).fit(cohort)
    prediction = recognizer.predict(cohort.sources["case04"])
    accuracy = np.mean(prediction.probabilities.argmax(1) == cohort.get_phase_indices("case04", prediction.times))
    assert recognizer.model.expected["videos"] == 1
    assert recognizer.model.expected["accuracy"] == pytest.approx(100 * accuracy, abs=0.05)


def test_cross_validation_excludes_each_fold_from_finetuning(operations, tiny_backbone, monkeypatch):
    tuning_calls, finetune_extractor = [], stages.finetune_extractor

    def record_call(dataset, videos, *arguments):
        tuning_calls.append(list(videos))
        return finetune_extractor(dataset, videos, *arguments)

    monkeypatch.setattr(stages, "finetune_extractor", record_call)
    PhaseRecognizer(backbone=tiny_backbone, finetune=True, finetune_epochs=1, epochs=1).fit(
        open_cohort_subset(operations, FINETUNING_VIDEOS)
    )
    all_videos, *folds = tuning_calls
    assert sorted(all_videos) == FINETUNING_VIDEOS
    assert sorted(video for fold in folds for video in set(FINETUNING_VIDEOS) - set(fold)) == FINETUNING_VIDEOS


def test_finetuned_model_streaming_equals_batch(finetuned_model_directory, operations):
    recognizer, path = (
        PhaseRecognizer.load(finetuned_model_directory, precision="fp32"),
        operations / "videos/case06.mp4",
    )
    stream = recognizer.stream()
    streamed = [stream.step(frame).probabilities for _, frame in read_frames(path, rate=recognizer.model.rate)]
    np.testing.assert_allclose(streamed, recognizer.predict(path).probabilities, atol=1e-3)


def test_diverged_finetuning_raises_input_error(operations):
    with pytest.raises(InputError, match="Lower --finetune-learning-rate"):
        PhaseRecognizer(backbone=SMALL_BACKBONE, finetune=True, finetune_epochs=1, finetune_learning_rate=0.05).fit(
            open_cohort_subset(operations, FINETUNING_VIDEOS)
        )


def test_derived_models_inherit_backbone_video_fingerprints(finetuned_model_directory, operations, tmp_path):
    sources, cohort = Cohort.open(operations).sources, open_cohort_subset(operations, ["case04"])
    PhaseRecognizer(init=finetuned_model_directory, epochs=1).fit(cohort).save(tmp_path / "child")
    for backbone_directory in finetuned_model_directory, tmp_path / "child":
        model = (
            PhaseRecognizer("frame", backbone=backbone_directory, epochs=1)
            .fit(open_cohort_subset(operations, ["case05"]))
            .model
        )
        assert [name for name in sources if model.has_seen(sources[name])] == [*FINETUNING_VIDEOS, "case05"]


def test_backbone_finetuning_videos_are_excluded_from_evaluation(finetuned_model_directory, operations, tmp_path):
    with pytest.warns(InputWarning, match="fine-tuned on case01, case02"):
        model = (
            PhaseRecognizer(backbone=finetuned_model_directory, epochs=1)
            .fit(open_cohort_subset(operations, ["case01", "case02"]))
            .model
        )
    assert not model.expected and "expected accuracy is unknown" in repr(model)
    with pytest.raises(InputError, match=r"fine-tuned on case03, which this comparison would test"):
        compare(
            open_cohort_subset(operations, ["case03", "case04", "case05", "case06"]),
            tmp_path,
            ["frame"],
            2,
            backbone=finetuned_model_directory,
        )
    result = compare(
        operations, tmp_path, ["frame"], 2, backbone=finetuned_model_directory, epochs=1
    )  # the backbone has not seen the test split
    assert set(result.videos.video).isdisjoint(FINETUNING_VIDEOS)


def test_validation_only_tool_labels_issue_warning(operations, tiny_backbone):
    cohort = Cohort.open(operations)
    videos = cohort.videos.assign(split=["train", "train", "val", "test", "test", "test"])
    tools = {"case03": cohort.tools["case03"]}
    with pytest.warns(InputWarning, match="Only validation videos have tool labels"):
        PhaseRecognizer(backbone=tiny_backbone, epochs=1).fit(replace(cohort, videos=videos, tools=tools))
