"""`compare` reuses a stored run only while the code that produced it is unchanged."""

import subprocess
import sys
from dataclasses import replace
from importlib import import_module, invalidate_caches

import pytest

from surgnb.phase.comparison import compare
from surgnb.phase.training.registry import MODELS, PhaseModelSpec, make_builder
from surgnb.workflow import experiments

SOURCES = {
    "user_helpers": "def get_gain():\n    return 1.0\n",
    "user_imported": "BIAS = 0.0\n",
    "user_model": """
import user_helpers
from torch import nn
from surgnb.phase.temporal import TemporalModel

OPTIONS = {"limit": 1000.0}

def clip(features, floor=-1000.0):
    return features.clamp(floor, OPTIONS["limit"])

class Network(TemporalModel):
    def __init__(self, channels, phases):
        super().__init__()
        self.head = nn.Linear(channels, phases)

    def forward(self, features, state=None):
        from user_imported import BIAS

        return self.head(clip(features) * user_helpers.get_gain()) + BIAS + 0.0
""",
}


@pytest.fixture
def load_network(tmp_path, monkeypatch):
    """Return a function that writes the user's modules with one replacement, and imports the model class again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def reload_network(old="", new=""):
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        invalidate_caches()
        return import_module("user_model").Network

    yield reload_network
    for name in SOURCES:
        sys.modules.pop(name, None)


@pytest.fixture
def count_runs(feature_cohort, tmp_path):
    cohort = feature_cohort()

    def compare_and_count_runs(model):
        compare(cohort, tmp_path / "out", [model], folds=1, epochs=1)
        return len(list((tmp_path / "out/runs").iterdir()))

    return compare_and_count_runs


@pytest.mark.parametrize("is_registered", [False, True])
def test_editing_called_function_invalidates_run(is_registered, load_network, count_runs, monkeypatch):
    def count_runs_after_edit(*replacement):
        network = load_network(*replacement)
        monkeypatch.setitem(MODELS, "custom", PhaseModelSpec(make_builder(network)))
        return count_runs("custom" if is_registered else network)

    assert [
        count_runs_after_edit(),
        count_runs_after_edit(),
        count_runs_after_edit("floor=-1000.0", "floor=-900.0"),
    ] == [1, 1, 2]


@pytest.mark.parametrize(
    ("old", "new"),
    [("+ 0.0", "+ 0.5"), ('": 1000.0', '": 9.0'), ("return 1.0", "return 2.0"), ("BIAS = 0.0", "BIAS = 1.0")],
)
def test_digest_covers_methods_globals_and_imports(old, new, load_network):
    before = experiments.digest_code(load_network())
    assert experiments.digest_code(load_network("OPTIONS =", "# A comment.\nOPTIONS =")) == before
    assert experiments.digest_code(load_network(old, new)) != before


def test_digest_is_stable_across_processes(load_network, tmp_path):
    expected = experiments.digest_code(load_network(), MODELS["opera-plus"])
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); from user_model import Network;"
        "from surgnb.phase.training.registry import MODELS;"
        "from surgnb.workflow.experiments import digest_code; print(digest_code(Network, MODELS['opera-plus']))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == expected


def test_replacing_registered_builder_invalidates_run(count_runs, monkeypatch):
    assert count_runs("frame") == 1
    monkeypatch.setitem(MODELS, "frame", replace(MODELS["frame"], build=MODELS["lstm"].build))
    assert count_runs("frame") == 2


def test_package_change_invalidates_run(count_runs, tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    monkeypatch.setattr(experiments, "PACKAGE_DIRECTORY", tmp_path / "package")
    assert count_runs("frame") == 1
    (tmp_path / "package/module.py").write_text("VALUE = 1\n")
    assert count_runs("frame") == 2
