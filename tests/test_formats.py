"""The label format registry, and labels passed as DataFrames. All inputs are synthetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numbered_videos import write

from surgnb import Cohort, InputError
from surgnb.cohort.formats import registry
from surgnb.cohort.formats.registry import LabelFormat
from surgnb.cohort.skill import load_cohort_tips, load_skill_labels


def read_events(path: Path) -> pd.DataFrame | None:
    """Return the phases in a JSON list of events, or None if `path` is another type of JSON file."""
    document = json.loads(path.read_bytes())
    if "events" not in document:
        return None
    events = pd.DataFrame(document["events"])
    return pd.DataFrame({"phase": events.label, "start": events.from_ms / 1000, "end": events.to_ms / 1000})


@pytest.fixture
def add_format():
    original_formats = registry.FORMATS.copy()
    yield registry.FORMATS.append
    registry.FORMATS[:] = original_formats


def save_events(path, *labels):
    events = [{"label": label, "from_ms": 5000 * k, "to_ms": 5000 * k + 5000} for k, label in enumerate(labels)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"events": events}))


@pytest.mark.parametrize("relative_path", ["a.json", "phase_annotations/a-phase.json"])
def test_registered_format_is_read_by_every_command(surgnb, add_format, tmp_path, relative_path):
    add_format(LabelFormat("our events", "phases", (".json",), read_events))
    np.save(tmp_path / "a.npy", np.zeros((10, 2)))
    save_events(path := tmp_path / relative_path, "Open", "Cut")
    assert Cohort.open(tmp_path, fps=1).phases.to_numpy().tolist() == [["a", "Open", 0, 5], ["a", "Cut", 5, 10]]
    assert json.loads(surgnb("phase", "evaluate", path, path, "--json").out)["accuracy"] == 100

    save_events(path, *"ABCDEF")
    assert surgnb("check", tmp_path, "--fps", 1).refused(path.name, "end at 0:00:30")
    path.write_text("{}")
    assert surgnb("check", tmp_path, "--fps", 1).refused(path.name, "needs the columns phase", "Cohort.from_tables")


def test_format_declares_file_pattern_and_phase_names(add_format, tmp_path):
    add_format(LabelFormat("a dataset", "phases", (".json",), read_events, "labels/*", {1: "Open", 2: "Cut"}))
    np.save(tmp_path / "a.npy", np.zeros((10, 2)))
    save_events(tmp_path / "labels/a.json", 2, 1)
    assert Cohort.open(tmp_path, fps=1).phases.phase.tolist() == ["Cut", "Open"]


TABLES = {
    "videos": pd.DataFrame({"video": ["a", "b"]}),
    "phases": pd.DataFrame({"video": ["a", "b"], "phase": "Cut", "start": 0}),
    "ratings": pd.DataFrame({"video": ["a", "b"], "flap": [5, 3], "completion": [4, 4]}),
    "tips": pd.DataFrame({"video": "b", "frame": [0, 50], "tip": "hook", "x": [8.5, np.nan], "y": [4, np.nan]}),
    "tools": pd.DataFrame({"video": ["a", "a", "b"], "frame": [0, 25, 0], "Hook": [0, 1, 1]}),
}


@pytest.mark.parametrize("input_type", ["files", "tables"])
def test_cohort_loads_every_label_type(tmp_path, input_type):
    for name in "ab":
        write(tmp_path / f"{name}.mp4", range(100))
    for name, table in TABLES.items() if input_type == "files" else ():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    cohort = Cohort.open(tmp_path) if input_type == "files" else Cohort.from_tables(**TABLES, folder=tmp_path)
    assert load_skill_labels(cohort).table.expert.to_dict() == {"a": True, "b": False}
    assert {name: tools.Hook.to_dict() for name, tools in cohort.tools.items()} == {"a": {0: 0, 1: 1}, "b": {0: 1}}
    [(name, keypoints)] = load_cohort_tips(cohort).items()
    assert (name, keypoints.time.tolist(), keypoints.x.isna().tolist()) == ("b", [0, 2], [False, True])


@pytest.mark.parametrize(
    ("label_type", "table", "expected_message"),
    [
        ("tips", TABLES["tips"].drop(columns="y"), "the tips table: needs the columns time or frame, x, y"),
        ("tools", TABLES["tools"].drop(columns="video"), "the tools table, row 1: video '' is empty"),
        ("tools", TABLES["tools"].assign(Hook=[0, 2, 1]), "row 2: Hook '2' must be 0 or 1"),
        ("tools", TABLES["tools"].assign(frame=[0, 2500, 0]), "the tools of a extend past its end"),
    ],
)
def test_dataframes_are_validated_like_files(tmp_path, label_type, table, expected_message):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.zeros((100, 2)))
    with pytest.raises(InputError, match=expected_message):
        Cohort.from_tables(TABLES["videos"].assign(fps=25), folder=tmp_path, **{label_type: table})
