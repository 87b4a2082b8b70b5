"""Names in any writing system, in SVG and PNG figures."""

import base64
import io
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image

from surgnb.report import figures, timelines

NAMES = ["准备", "切開 と 剥離", "봉합", "เย็บแผล", "सिलाई"]
pytestmark = pytest.mark.filterwarnings("error:Glyph")


def plot_all_figures(names):
    table = pd.DataFrame({"phase": names, "start": range(len(names)), "end": range(1, len(names) + 1)})
    return [
        timelines.plot_timelines({names[1]: table}, names, title=f"{names[2]}: 75% accurate"),
        figures.plot_confusion_matrix(np.eye(len(names)), names),
        figures.plot_frame_grid({"highest": {}}, names),
        figures.plot_confidence_intervals(dict.fromkeys(names, (1, 0, 2)), "points"),
        figures.plot_site_weights({"vanilla": [{f"weight of {name}": 1 for name in names}]}),
    ]


@pytest.fixture
def installed_fonts(monkeypatch):
    """Replace the system's font paths with a list that starts empty, and return it."""
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    return paths


def write_font(path, characters):
    """Write a font that renders each of `characters` as a triangle, and return its path."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "triangle"])
    font.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "triangle": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (900, 0), "triangle": (900, 0)})
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def test_names_without_font_are_numbered_in_order(installed_fonts):
    for figure in plot_all_figures(NAMES):
        description = Image.open(io.BytesIO(timelines.encode_png(figure))).text["Description"]
        assert description.splitlines() == [f"[{number}] {name}" for number, name in enumerate(NAMES, start=1)]
        assert all(name in timelines.encode_svg(figure).decode() for name in NAMES)


def test_fallback_font_is_used_and_corrupt_font_is_skipped(installed_fonts, tmp_path):
    (tmp_path / "a.ttf").write_bytes(b"not a font")
    installed_fonts += [str(tmp_path / "a.ttf"), write_font(tmp_path / "b.ttf", "".join(NAMES).replace(" ", ""))]
    for figure in plot_all_figures(NAMES):
        assert "Description" not in Image.open(io.BytesIO(timelines.encode_png(figure))).text


def test_page_figures_keep_names_as_svg_text(surgnb, feature_cohort, tmp_path):
    names = [*NAMES, "<b> & $5 or $6"]
    cohort = feature_cohort(phases=names)
    surgnb("phase", "train", cohort, "--epochs", 1, "--out", tmp_path / "model")
    surgnb("phase", "predict", tmp_path / "model", cohort, "--split", "test", "--out", tmp_path / "out")
    assert surgnb("phase", "evaluate", tmp_path / "out", cohort, "--page", tmp_path / "scores.html").status == 0
    encoded_figures = re.findall(
        r'image/svg\+xml;base64,([^"]*)', (tmp_path / "scores.html").read_text(encoding="utf-8")
    )
    texts = [set(ElementTree.fromstring(base64.b64decode(figure)).itertext()) for figure in encoded_figures]
    assert (
        sum(set(names) <= figure_texts for figure_texts in texts) == 3
    )  # the confusion matrix, and the best and worst video


def test_control_characters_do_not_invalidate_svg():
    figure = figures.plot_confidence_intervals({"one\x0btwo\udce9": (1, 0, 2)}, "points")
    assert "one two " in ElementTree.fromstring(timelines.encode_svg(figure)).itertext()
