"""Adapting to another site, and skill from uncut synthetic operations.

    python benchmarks/new_site.py FOLDER skill methods phases analyze

`skill` and `phases` measure what `--target` chooses, and `methods` each method by name. Cohorts are kept in FOLDER.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, run_studies, show
from PIL import Image
from skill_cohorts import SITE_SEEDS, SMALL, drawn, first_site, other_site

from surgnb import Cohort, PhaseRecognizer, SkillAssessor
from surgnb.cli.analyze import AnalysisBatchPredictor
from surgnb.cohort.skill import find_step_spans
from surgnb.cohort.splits import TARGET_PREFIX
from surgnb.learn.backbones import SMALL_BACKBONE
from surgnb.learn.group_drsl import ADAPTATION_METHODS, NO_ADAPTATION
from surgnb.learn.statistics import compute_delong_interval
from surgnb.runtime.devices import select_compute
from surgnb.skill.comparison import compare_skill
from surgnb.skill.inference.model import SkillModel
from surgnb.skill.registry import make_skill_settings
from surgnb.skill.training.trainer import SkillTrainer
from surgnb.synthetic.scene import RATED_STEP
from surgnb.workflow.estimator import fit_single_model
from surgnb.workflow.results.inputs import find_recordings
from surgnb.workflow.results.writer import write_results

HOME, DEFAULT = "at the first site", "the default"


def report(title: str, rows: dict[object, dict], digits: int) -> None:
    """Each run's figures, their means, and how much of the loss the default wins back."""
    table = pd.DataFrame.from_dict(rows, orient="index")
    mean = table.mean(numeric_only=True)
    title += f": {mean[HOME] - mean[NO_ADAPTATION]:.3f} lost, and {mean[DEFAULT] - mean[NO_ADAPTATION]:.3f} won back"
    show(title, pd.concat([table, mean.to_frame("mean").T]).reset_index(names="run"), digits)


def skill_figures(trainer: SkillTrainer, model: SkillModel, at_target: bool) -> tuple[float, float]:
    """The AUC and the accuracy on one site's test videos."""
    videos = [name for name in trainer.make_default_fold(0).test if name.startswith(TARGET_PREFIX) == at_target]
    scores = pd.DataFrame(trainer.predict_videos(model, videos)).T.score
    expert = trainer.dataset.labels.table.value[videos] == 1
    return compute_delong_interval(expert, scores).value, ((scores > 0.5) == expert).mean()


def skill(folder: Path) -> None:
    """The hard site and the easy one, each with ten labelled videos and 50 to test."""
    rows: dict[str, dict] = {"hard": {}, "second": {}}
    for seed in SITE_SEEDS:
        source, settings = first_site(folder, seed), make_skill_settings(seed=seed, **SMALL)
        trained: dict[object, dict] = {}  # the model of the source is trained once for both sites
        for site, runs in rows.items():
            trainer = SkillTrainer(source, other_site(folder, seed, site), settings, select_compute("cpu"))
            trainer.clip_models = trained
            alone = trainer.train_fold(trainer.get_source_fold(trainer.make_default_fold(seed), settings), settings)
            trained = trainer.clip_models
            chosen = fit_single_model(trainer, settings, has_target=True)
            before, after = (skill_figures(trainer, model, True) for model in (alone, chosen))
            runs[seed] = {HOME: skill_figures(trainer, alone, False)[0], NO_ADAPTATION: before[0], DEFAULT: after[0]}
            runs[seed] |= {"accuracy before": before[1], "after": after[1], "chose": chosen.adaptation["chosen"]}
            report(f"AUC at the {site} site", runs, 3)


def methods(folder: Path) -> None:
    """Each method by name, at both sites."""
    for site in "hard", "second":
        rows = {}
        for seed in SITE_SEEDS:
            source, target = first_site(folder, seed), other_site(folder, seed, site)
            found = compare_skill(source, folder / f"out-{site}{seed}", ["aggregation"], 1, [seed], target, **SMALL)
            rows[f"seed {seed}"] = (
                found.tables["4-VII"].numbers.set_index("model").auc[[NO_ADAPTATION, *ADAPTATION_METHODS]]
            )
        table = pd.DataFrame(rows)
        show(f"AUC at the {site} site", table.assign(mean=table.mean(axis=1)).reset_index(names="method"))


def other_camera(picture: Image.Image) -> Image.Image:
    """Paler, greener and brighter in the shadows, behind a small round mask."""
    pixels = np.asarray(picture.convert("RGB")) / 255
    pixels = (0.6 * pixels + 0.4 * pixels.mean(axis=2, keepdims=True)) ** 0.7 * [0.8, 1.0, 1.1]
    rows, columns = np.ogrid[-1 : 1 : picture.height * 1j, -1 : 1 : picture.width * 1j]
    return Image.fromarray((255 * pixels.clip(0, 1) * (rows**2 + columns**2 < 0.85**2)[..., None]).astype(np.uint8))


def operations(folder: Path, names: list[str], changed: bool) -> Cohort:
    """Some of the real operations with no tool labels, as they are or `changed` to the other camera."""
    real, cohort = DATA / "cholec80-frames", folder / "-".join([*names, "changed" if changed else "plain"])
    if not (cohort / "videos.csv").exists():
        for name in names:
            (cohort / "frames" / name).mkdir(parents=True, exist_ok=True)
            for path in (real / "frames" / name).iterdir():
                source = folder / "changed" / name / path.name if changed else path
                if not source.exists():
                    source.parent.mkdir(parents=True, exist_ok=True)
                    other_camera(Image.open(path)).save(source, quality=90)
                (cohort / "frames" / name / path.name).write_bytes(source.read_bytes())
            labels = Path("phase_annotations", f"{name}-phase.txt")
            (cohort / labels).parent.mkdir(exist_ok=True)
            (cohort / labels).write_bytes((real / labels).read_bytes())
        pd.DataFrame({"video": names, "fps": 25}).to_csv(cohort / "videos.csv", index=False)
    return Cohort.open(cohort)


def accuracy(recognizer: PhaseRecognizer, cohort: Cohort) -> float:
    """The online accuracy on a cohort's one operation. A sample with no phase is wrong."""
    [(name, source)] = cohort.sources.items()
    found = recognizer.predict(source)
    truth = cohort.get_phase_indices(name, found.times)
    return 100 * (np.array(found.phases) == np.array(cohort.phase_names)[truth])[truth >= 0].mean()


def phases(folder: Path) -> None:
    """Each real operation is tested in turn. The next two are the source, and the last two the target's labelled ones."""
    names, rows = [f"video{number:02}" for number in range(1, 6)], {}
    for place in range(len(names)):
        test, *others = names[place:] + names[:place]
        source, target = operations(folder, others[:2], False), operations(folder, others[2:], True)
        home, away = (operations(folder, [test], changed) for changed in (False, True))
        alone = PhaseRecognizer(backbone=SMALL_BACKBONE, quick=True).fit(source)
        chosen = PhaseRecognizer(backbone=SMALL_BACKBONE, quick=True).fit(source, target)
        rows[test] = {
            HOME: accuracy(alone, home),
            NO_ADAPTATION: accuracy(alone, away),
            DEFAULT: accuracy(chosen, away),
        }
        rows[test]["chose"] = chosen.model.adaptation["chosen"]
        report("Accuracy under another camera", rows, 1)


def analyze(folder: Path) -> None:
    """Both models train on 60 uncut operations, and meet 40 others by other surgeons."""
    training, test = (drawn(folder / f"uncut{seed}", count, seed, length=75) for seed, count in ((31, 60), (32, 40)))
    phases = PhaseRecognizer(backbone=SMALL_BACKBONE).fit(training).model
    assessor, spans = SkillAssessor(step=RATED_STEP, **SMALL).fit(training), find_step_spans(test, RATED_STEP)
    batch = AnalysisBatchPredictor(phases, assessor.model, RATED_STEP)
    rows = write_results(batch, find_recordings(test.folder), folder / "analysis", images=False, force=True)
    true = [assessor.predict(source, span=spans[name]).score for name, source in test.sources.items()]
    expert, error = (
        test.videos.skill == "expert",
        (rows[["start", "end"]] - np.array([spans[name] for name in test.sources])).abs(),
    )
    figures = {
        "AUC, true cuts": compute_delong_interval(expert, true).value,
        "AUC, analyze": compute_delong_interval(expert, rows.score.fillna(0.5)).value,
    }
    figures |= {"step found in": rows.score.count(), "of": len(rows), "mean error of a cut, s": error.stack().mean()}
    show("Uncut operations", pd.DataFrame([figures]), 3)


if __name__ == "__main__":
    run_studies(__doc__, [skill, methods, phases, analyze])
