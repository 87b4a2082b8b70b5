"""Adaptation to a second site, domain shift warnings, and skill assessment of uncut operations."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from numbered_videos import write

from surgnb import Cohort, InputError, PhaseRecognizer, SkillAssessor
from surgnb.cohort.skill import find_step_spans
from surgnb.cohort.splits import TARGET_PREFIX
from surgnb.learn import training
from surgnb.learn.group_drsl import ADAPTATION_METHODS, NO_ADAPTATION, SiteWeights
from surgnb.learn.training import OptimizerConfig, train_model
from surgnb.phase.comparison import compare
from surgnb.runtime.devices import select_compute
from surgnb.skill.comparison import compare_skill
from surgnb.skill.training.trainer import SkillTrainer
from surgnb.synthetic.cohort import write_cohort
from surgnb.synthetic.scene import RATED_STEP

SITES = ["old"] * 8 + ["new"] * 2


def fit_scalar_model(sites, epochs=10, key=None):
    """Train one weight, whose optimum is 0 at the old site and 3 at the new site. Return it and the history."""
    model, targets = torch.nn.Linear(1, 1, bias=False), torch.tensor([0.0] * 8 + [3.0] * 2)
    torch.nn.init.ones_(model.weight)

    def compute_loss(batch):
        weights, losses = sites.get_video_weights(batch), (model.weight[0] - targets[batch]) ** 2
        sites.record_losses(losses, batch)
        return {"loss": (weights * losses).mean()}

    optimizer_config = OptimizerConfig(epochs, 0.02)
    history = train_model(
        model,
        lambda rng: sites.sample_epoch_order(rng).reshape(-1, 2),
        compute_loss,
        None,
        optimizer_config,
        select_compute("cpu"),
        key,
        sites=sites,
    )
    return model.weight.item(), pd.DataFrame(history)


@pytest.mark.parametrize("thesis", [False, True])
def test_site_weights_stay_normalized_and_increase_with_loss(thesis):
    sites = SiteWeights(SITES, "group-drsl", thesis)
    initial_weight, (_, history) = sites.weights[1].item(), fit_scalar_model(sites, 5)
    np.testing.assert_allclose(0.8 * history["weight of old"] + 0.2 * history["weight of new"], 1, atol=1e-6)
    assert (history.filter(like="weight of") >= 0).all(axis=None) and history["weight of new"].iloc[-1] > initial_weight


def test_site_weights_with_three_sites():
    sites = SiteWeights(list("aabbbc"), "group-drsl", thesis=True)
    sites.record_losses(torch.tensor([1.0, 1, 2, 2, 2, 1]), range(6))
    sites.finish_epoch()
    assert sites.shares.argmax() == 1 and sites.weights[sites.sites].mean().item() == pytest.approx(1)


def test_unit_site_weights_match_vanilla():
    fixed_weight, vanilla = (
        fit_scalar_model(SiteWeights(SITES, method, thesis=True), 4)[0] for method in ("group-drsl", "vanilla")
    )
    assert (
        fixed_weight == pytest.approx(vanilla, abs=1e-7)
        and fit_scalar_model(SiteWeights(SITES, "group-drsl"), 4)[0] > vanilla + 0.05
    )


@pytest.mark.parametrize("thesis", [False, True])
def test_batch_without_target_video(thesis):
    sites = SiteWeights(SITES, "group-drsl", thesis)
    sites.epoch, weight = 4, sites.weights[0].item()
    assert sites.get_video_weights([0, 1]).tolist() == pytest.approx([weight, weight])
    sites.record_losses(torch.tensor([1.0, 3.0]), [0, 1])
    assert np.isfinite(list(sites.finish_epoch().values())).all() and sites.shares.sum().item() == pytest.approx(1)


def test_checkpoint_restores_site_weights(empty_cache, monkeypatch):
    finish = training.TrainingState.finish_epoch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "CHECKPOINT_SECONDS", 0)
        patch.setattr(
            training.TrainingState,
            "finish_epoch",
            lambda run, record: 1 / 0 if len(run.history) == 4 else finish(run, record),
        )
        fit_scalar_model(SiteWeights(SITES, "group-drsl"), key="line")
    assert (
        fit_scalar_model(SiteWeights(SITES, "group-drsl"), key="line")[0]
        == fit_scalar_model(SiteWeights(SITES, "group-drsl"))[0]
    )


@pytest.fixture
def two_sites(feature_cohort):
    """Return a source cohort, and a target whose first two channels are swapped and whose phase names are upper case."""
    source, target = feature_cohort(), feature_cohort(["", "", "", "test"], ("OPEN", "CUT", "CLOSE"), "target")
    for path in target.glob("features/*.npy"):
        np.save(path, np.load(path)[:, [1, 0, 2]] + [0, 0, 3])
    return source, target


def test_phase_training_adapts_and_target_training_videos_are_not_scored(surgnb, two_sites, tmp_path):
    (source, target), scores = two_sites, {}
    for name, options in {"plain": [], "adapted": ["--target", target]}.items():
        trained = surgnb("phase", "train", source, "--out", tmp_path / name, "--epochs", 25, *options)
        surgnb("phase", "predict", tmp_path / name, target, "--out", tmp_path / f"{name}-out")
        scores[name] = json.loads(surgnb("phase", "evaluate", tmp_path / f"{name}-out", target, "--json").out)
    method = PhaseRecognizer.load(tmp_path / "adapted").settings.adapt
    assert method in ADAPTATION_METHODS and f"Chose {method} by cross-validation" in trained.out
    assert list(scores["adapted"]["per_video"]) == ["v3"]
    assert scores["adapted"]["accuracy"] >= 85 > 60 > scores["plain"]["accuracy"]


def test_adaptation_uses_site_column_without_target(feature_cohort):
    directory = feature_cohort()
    with pytest.raises(InputError, match="two or more sites"):
        PhaseRecognizer(epochs=1, adapt="group-drsl").fit(Cohort.open(directory))
    (directory / "videos.csv").write_text("video,fps,site,split\nv0,1,A,\nv1,1,B,\nv2,1,C,\nv3,1,A,val\n")
    history = PhaseRecognizer(epochs=1, adapt="group-drsl").fit(Cohort.open(directory)).model.history["phases"]
    assert [name for name in history[0] if "weight" in name] == ["weight of a", "weight of b", "weight of c"]


def test_inconsistent_cohorts_are_reported(surgnb, two_sites, tmp_path):
    source, target = two_sites
    train = ["phase", "train", source, "--out", tmp_path / "model", "--epochs", 1]
    assert surgnb(*train, "--target", source).refused("in both cohorts")
    (target / "phases.csv").write_text((target / "phases.csv").read_text().replace("CUT", "Incise"))
    assert "has Incise, and the source's phases are" in surgnb(*train, "--target", target).err
    surgnb("phase", "predict", tmp_path / "model", target, "--out", tmp_path / "out")
    assert "made on other files" in surgnb("phase", "evaluate", tmp_path / "out", source).err
    (source / "videos.csv").write_text("video,fps,site,split\nv0,1,A,\nv1,1,B,\nv2,1,,\nv3,1,A,val\n")
    assert surgnb(*train, "--force", "--adapt", "group-drsl").refused("have no site")


def test_phase_compare_with_an_external_cohort(two_sites, tmp_path):
    source, target = map(Cohort.open, two_sites)
    compare(source, tmp_path / "out", ["opera-plus"], folds=1, external=target, epochs=12)
    accuracy = pd.read_csv(tmp_path / "out/adaptation.csv").set_index("model").accuracy
    assert (
        accuracy.index.tolist() == [NO_ADAPTATION, *ADAPTATION_METHODS]
        and (accuracy[list(ADAPTATION_METHODS)] > accuracy[NO_ADAPTATION]).all()
    )
    assert all(
        (tmp_path / "out" / name).exists() for name in ("external.md", "adaptation-gains.csv", "site-weights.png")
    )


@pytest.fixture(scope="module")
def skill_sites(tmp_path_factory):
    """Return two sites' cohorts of cut videos with ratings. The second has no tips and no split."""
    root, options = tmp_path_factory.mktemp("clinics"), {"length": 15, "size": (64, 48), "cut": True, "ratings": True}
    source, target = (
        write_cohort(root / "first", 8, **options),
        write_cohort(root / "second", 8, site="second", **options),
    )
    (target / "tips.csv").unlink()
    pd.read_csv(target / "videos.csv").drop(columns="split").to_csv(target / "videos.csv", index=False)
    return Cohort.open(source), Cohort.open(target)


def test_skill_compare_cross_validates_over_a_small_target(skill_sites, tiny_backbone, tmp_path, monkeypatch):
    folds, run = [], SkillTrainer.train_fold
    monkeypatch.setattr(
        SkillTrainer, "train_fold", lambda self, fold, settings: folds.append(fold) or run(self, fold, settings)
    )
    table = compare_skill(
        skill_sites[0], tmp_path, ["aggregation"], 1, external=skill_sites[1], backbone=tiny_backbone, width=4, epochs=2
    ).tables["4-VII"]
    assert (
        table.numbers.model.tolist()[:5] == [NO_ADAPTATION, *ADAPTATION_METHODS]
        and table.numbers["p against no adaptation"].count() == 4
    )
    assert "Scored on 2 expert and 6 novice" in table.note and (tmp_path / "site-weights.png").exists()
    assert all(
        name.startswith(TARGET_PREFIX) and name not in fold.train + fold.val for fold in folds[1:] for name in fold.test
    )


def test_single_class_target_has_no_auc(skill_sites, tiny_backbone, tmp_path):
    source, target = skill_sites
    novices = Cohort.from_tables(
        target.videos.reset_index().iloc[[1, 2, 3, 5]][["video", "path"]].assign(skill="novice"), folder=tmp_path
    )
    tables = compare_skill(
        source, tmp_path / "out", ["no-spatial"], 1, external=novices, backbone=tiny_backbone, width=4, epochs=1
    ).tables
    assert all(
        set(tables[number].shown.AUC[:1]) == {"n/a"} and "all of one class" in tables[number].note
        for number in ("4-VI", "4-VII")
    )


def test_skill_training_with_target(skill_sites, tiny_backbone):
    trained = (
        SkillAssessor("whole-video", backbone=tiny_backbone, width=4, epochs=2, adapt="weighted-group-drsl")
        .fit(*skill_sites)
        .model
    )
    assert all("weight of second" in stage[-1] for stage in trained.history.values()) and len(trained.history) == 2


def test_domain_shift_warning(surgnb, phase_model, operations, tmp_path):
    outcome = surgnb(
        "phase",
        "predict",
        phase_model,
        write(tmp_path / "grid.mp4", range(40), 1),
        operations,
        "--out",
        tmp_path / "out",
    )
    assert outcome.status == 0 and outcome.err.count("unlike the training videos") == 1
    assert "unlike the training videos" in (tmp_path / "out/grid.html").read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "out/review.csv").dropna(subset="warning").video.tolist() == ["grid"]


def test_analyze_scores_predicted_step(surgnb, phase_model, operations, tiny_backbone, tmp_path):
    options = ["--backbone", tiny_backbone, "--width", 4, "--epochs", 1]
    assert (
        surgnb("skill", "train", operations, "--out", tmp_path / "skill", "--step", RATED_STEP.upper(), *options).status
        == 0
    )
    lengths = [end - start for start, end in find_step_spans(Cohort.open(operations), RATED_STEP).values()]
    assert set(SkillAssessor.load(tmp_path / "skill").model.network.familiarity.lengths.tolist()) <= set(lengths)

    sources = operations, write(tmp_path / "blink.mp4", [0])
    command = [
        "analyze",
        *sources,
        "--phase-model",
        phase_model,
        "--skill-model",
        tmp_path / "skill",
        "--out",
        tmp_path / "out",
        "--step",
    ]
    assert surgnb(*command, "Rhexis").refused("no phase called 'Rhexis'", RATED_STEP)
    assert surgnb(*command, "Dissection").refused("was trained on", "cannot score Dissection")
    outcome, rows = surgnb(*command, RATED_STEP), pd.read_csv(tmp_path / "out/scores.csv").set_index("video")
    assert outcome.status == 0 and len(rows) == 7 and (rows.score.isna() == (rows.stretches == 0)).all()
    assert "was not found" in rows.warning["blink"] and all(
        (tmp_path / f"out/{name}.html").exists() for name in rows.index
    )

    name, row = next(rows.dropna(subset="score").iterrows())
    direct_prediction = SkillAssessor.load(tmp_path / "skill").predict(
        operations / f"videos/{name}.mp4", span=(row.start, row.end)
    )
    assert row.score == pytest.approx(direct_prediction.score)


def test_join_sites_preserves_ignored_intervals(tmp_path):
    from surgnb.cohort.splits import join_sites

    def make_cohort(name, seed, ignored_phase):
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(seed).random((20, 3)))
        labels = pd.DataFrame({"video": name, "phase": ["Cut", ignored_phase], "start": [0, 10]})
        return Cohort.from_tables(
            pd.DataFrame({"video": [name], "fps": 1}), labels, folder=tmp_path, ignore=[ignored_phase]
        )

    ignored = join_sites(make_cohort("a", 0, "Waiting"), make_cohort("b", 1, "Lens cleaning")).ignored
    assert ignored[["video", "phase"]].to_numpy().tolist() == [["a", "Waiting"], [TARGET_PREFIX + "b", "Lens cleaning"]]
