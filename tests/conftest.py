import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from surgnb.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SURGNB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is not part of the project."""
    folder = Path(os.environ.get("SURGNB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set SURGNB_TEST_DATA to run the tests on real data")
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, *words):
        """Whether the command ended with one message that holds all of `words`."""
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.status, len(errors)) == (2, 1), self.err
        return all(str(word) in errors[0] for word in words)


@pytest.fixture
def surgnb(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """A folder with a very small ResNet of random weights."""
    import torch

    from surgnb.learn.backbones import Backbone, BackboneSpec, save_backbone

    torch.manual_seed(0)
    folder, arguments = (
        tmp_path_factory.mktemp("backbone"),
        {"channels": [8, 8, 16, 16], "stem_width": 8, "zero_init_last": False},
    )
    save_backbone(Backbone(BackboneSpec("tiny", "resnet10t", (48, 48), (0.5,) * 3, (0.25,) * 3, arguments)), folder)
    return folder


@pytest.fixture(scope="session")
def operations(tmp_path_factory):
    """Six short synthetic operations as video files, with made-up tool labels."""
    from surgnb import Cohort
    from surgnb.synthetic.cohort import write_cohort

    folder = write_cohort(tmp_path_factory.mktemp("operations"), videos=6, length=40, fps=2, size=(96, 72))
    cohort = Cohort.open(folder)
    (folder / "tool_annotations").mkdir()
    for name, source in cohort.sources.items():
        rows = [
            f"{2 * k}\t{label % 2}\t{int(label == 2)}\n"
            for k, label in enumerate(cohort.get_phase_indices(name, source.get_sample_times(1)))
        ]
        (folder / "tool_annotations" / f"{name}-tool.txt").write_text("Frame\tHook\tClipper\n" + "".join(rows))
    return folder


@pytest.fixture(scope="session")
def phase_model(operations, tiny_backbone, tmp_path_factory):
    from surgnb import Cohort, PhaseRecognizer

    folder = tmp_path_factory.mktemp("phase-model")
    PhaseRecognizer(backbone=tiny_backbone, epochs=8).fit(Cohort.open(operations)).save(folder)
    return folder


@pytest.fixture
def feature_cohort(tmp_path):
    """Make a cohort of synthetic features, in which each phase lasts 10 s and has a channel of its own."""

    def make(splits=("train", "train", "val", "test"), phases=("Open", "Cut", "Close"), name="features"):
        folder, random = tmp_path / name, np.random.default_rng(0)
        (folder / "features").mkdir(parents=True)
        rows = []
        for number in range(len(splits)):
            signal = np.eye(len(phases)).repeat(10, axis=0)
            np.save(folder / f"features/v{number}.npy", signal + 0.2 * random.normal(size=signal.shape))
            rows += [f"v{number},{phase},{10 * k},{10 * k + 10}\n" for k, phase in enumerate(phases)]
        (folder / "phases.csv").write_text("video,phase,start,end\n" + "".join(rows), encoding="utf-8")
        (folder / "videos.csv").write_text(
            "video,fps,split\n" + "".join(f"v{n},1,{split}\n" for n, split in enumerate(splits))
        )
        return folder

    return make
