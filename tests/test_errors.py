"""Input errors carry their code, file and video as attributes."""

import ast
import pickle
from pathlib import Path

import pytest

from surgnb import Cohort, InputError

ROOT = Path(__file__).resolve().parent.parent


def test_every_input_error_has_a_code():
    calls = [
        (path, node)
        for path in (ROOT / "surgnb").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "InputError"
    ]
    assert len(calls) > 200
    assert not [
        f"{path}:{node.lineno}" for path, node in calls if "code" not in [keyword.arg for keyword in node.keywords]
    ]


def test_errors_of_a_cohort_name_their_video_and_file(feature_cohort):
    directory = feature_cohort()
    for name in "v1", "v2":
        (directory / f"features/{name}.npy").write_text("not an array")
    with pytest.raises(InputError) as raised:
        Cohort.open(directory)
    for exception in raised.value, pickle.loads(pickle.dumps(raised.value)):
        assert [(error.video, error.path.name) for error in exception.errors] == [("v1", "v1.npy"), ("v2", "v2.npy")]
        assert len({error.code for error in exception.errors}) == 1 and str(exception) == str(raised.value)
