"""Surgical video analysis. The public names load on first use, so that importing surgnb does not import torch."""

lazy from importlib import metadata as _metadata

lazy from .cohort.cohort import Cohort
lazy from .core.errors import InputError, InputWarning
lazy from .phase.recognizer import PhaseRecognizer
lazy from .skill.assessor import SkillAssessor
lazy from .video.sources import read_frames

__all__ = ["Cohort", "InputError", "InputWarning", "PhaseRecognizer", "SkillAssessor", "read_frames"]


def __getattr__(name: str) -> str:
    """Return `__version__` from the package metadata, which is too slow to read at import time."""
    if name == "__version__":
        return _metadata.version("surgnb")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
