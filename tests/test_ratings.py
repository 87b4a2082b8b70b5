"""Ratings files, and the rule that turns them into labels."""

import re
from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort
from surgnb.cohort.formats.registry import read_labels
from surgnb.cohort.labels.ratings import Outcome, RatingRule, compute_rater_agreement, parse_outcome, parse_ratings
from surgnb.cohort.skill import load_skill_labels
from surgnb.core.errors import InputError, InputWarning


@pytest.fixture
def read_ratings(tmp_path):
    def read_ratings(text, *rule):
        (tmp_path / "ratings.csv").write_text(text)
        return parse_ratings(read_labels(tmp_path / "ratings.csv", "ratings"), RatingRule(*rule))

    return read_ratings


def test_ico_oscar_on_every_pair_of_scores():
    scores = pd.DataFrame(product(range(2, 6), repeat=2))
    assert scores[RatingRule().is_expert(scores)].to_numpy().tolist() == [[4, 5], [5, 4], [5, 5]]


def test_a_mean_that_equals_the_threshold_is_expert(read_ratings):
    assert read_ratings("Video ID;a;b;c\n007;0,1;0,7;0,4\n", (), 0.4).compute_labels().expert.to_dict() == {"007": True}


@pytest.mark.parametrize("text", ["video,x,y,z\na,1,2,4\nb,5,5,3\n", "video,x,y,z,OSATS\na,1,2,4,7\nb,5,5,3,13\n"])
def test_a_longer_rubric_gives_its_total(read_ratings, text):
    assert read_ratings(text).compute_labels().total.to_dict() == {"a": 7, "b": 13}


def test_a_video_with_a_missing_item_is_unrated(read_ratings):
    with pytest.warns(InputWarning, match="b lack a score"):
        assert list(read_ratings("video,x,y\na,5,5\nb,5,\n").compute_labels().index) == ["a"]


@pytest.mark.parametrize(
    ("text", "rule", "message"),
    [
        ("video,x,y\na,5,1\n", (), "row 2: y '1' is outside"),
        ("video,x,y\na,5,5\nb,4,good\n", (), "row 3: y 'good' is not a number"),
        ("video,x,y\na,5,5\na,4,4\n", (), "row 3.*rated twice"),
        ("video,x,y\na,5,5\n", (("z",), 3), "no column z"),
        ("video,x,y\n", (), "no ratings"),
    ],
)
def test_invalid_ratings_are_rejected(read_ratings, text, rule, message):
    with pytest.raises(InputError, match=message):
        read_ratings(text, *rule)


def test_alpha_matches_pairwise_krippendorff_definition(read_ratings):
    units = [[1, 2, 2], [4, 5], [3, 3, 1, 2], [5]]
    text = "video,rater,x\n" + "".join(f"v{u},r{r},{m}\n" for u, unit in enumerate(units) for r, m in enumerate(unit))
    pooled = np.concatenate(units[:3])
    observed = sum((a - b) ** 2 / (len(unit) - 1) for unit in units[:3] for a, b in permutations(unit, 2)) / len(pooled)
    expected = np.mean([(a - b) ** 2 for a, b in permutations(pooled, 2)])
    assert compute_rater_agreement(read_ratings(text, (), 3))["alpha"] == pytest.approx(1 - observed / expected)
    assert compute_rater_agreement(read_ratings("video,x\na,1\n", (), 3)) is None


@pytest.mark.parametrize(
    "text",
    [
        "record_id,video,redcap_repeat_instance,x1,x2,x3,osats_timestamp,osats_complete\n"
        "1,a,,,,,,\n1,a,1,1,2,4,2026-01-15 09:30,2\n2,b,1,5,5,3,2026-01-16 10:00,0\n",
        "Timestamp,Email Address,video,x1,x2,x3,Comments\n46037.4,p@x.org,a,1,2,4,3 attempts\n46038.5,p@x.org,b,5,5,3,2\n",
        "ID,Start time,video,x1,x2,x3,Duration (in seconds)\n1,9.30,a,1,2,4,5\n2,9.45,b,5,5,3,4\n",
        "ResponseId,Status,Progress,Finished,video,x1,x2,x3\nR_1,0,100,1,a,1,2,4\nR_2,0,100,1,b,5,5,3\n",
        "video,x1,x2,x3\na,1 - poor,2,Good (4)\nb,5 - very good,5,Fair (3)\n",
        'video,x1,x2,x3\na,"1, Poor",2/5,4: good\nb,5 = best,5/5,3. Fair\n',
        "video,Evaluator,x1,x2,x3\na,1,1,1,4\na,2,1,3,4\nb,1,5,5,3\nb,2,NA,NA,NA\n",
        "video,x1_rater1,x1_rater2,x2_rater1,x2_rater2,x3_rater1,x3_rater2\na,1,1,1,3,4,4\nb,5,,5,,3,\n",
        "video,Reviewer A: x1,Reviewer A: x2,Reviewer A: x3,Reviewer B: x1,Reviewer B: x2,Reviewer B: x3,"
        "Reviewer A: comments\na,1,1,4,1,3,4,slow\nb,5,5,3,5,5,3,\n",
        "video,x1_R1,x2_R1,x3_R1,total_R1,x1_R2,x2_R2,x3_R2,total_R2\na,1,1,4,6,1,3,4,8\nb,5,5,3,13,5,5,3,13\n",
        "video,Rater 1,Rater 2,Rater 3\na,6,7,8\nb,13,12,14\n",
    ],
)
def test_total_contains_exactly_the_rubric_items(read_ratings, text):
    assert read_ratings(text).compute_labels().total.to_dict() == {"a": 7, "b": 13}


def test_checklist_of_yes_and_no_is_summed(read_ratings):
    ratings = read_ratings("video,ports,clips,dissection\na,Y,N,yes\nb,Y,Y,1\n")
    assert ratings.compute_labels().total.to_dict() == {"a": 2, "b": 3}


@pytest.mark.parametrize(
    ("heading", "first", "second", "code"),
    [
        ("goals_complete", 2, 2, "ambiguous_rating_column"),
        ("attempt", 1, 2, "ambiguous_rating_column"),
        ("How confident are you in your rating?", 5, 4, "ambiguous_rating_column"),
        ("Rater certainty", 5, 4, "ambiguous_rating_column"),
        ("How difficult was this case?", 2, 4, "ambiguous_rating_column"),
        ("PGY", 3, 5, "ambiguous_rating_column"),
        ("Mittel", 2.33, 4.33, "ambiguous_rating_column"),
        ("blinded", "yes", "no", "ambiguous_rating_column"),
        ("tissue", "Poor", "Very good", "marks_without_numbers"),
        ("tissue", "3 or 4", 5, "invalid_number"),
    ],
)
def test_ambiguous_column_raises_until_items_are_named(read_ratings, heading, first, second, code):
    text = f"video,x1,x2,x3,{heading}\na,1,2,4,{first}\nb,5,5,3,{second}\n"
    with pytest.raises(InputError, match=re.escape(heading)) as caught:
        read_ratings(text)
    assert caught.value.code == code
    assert read_ratings(text, ("x1", "x2", "x3")).compute_labels().total.to_dict() == {"a": 7, "b": 13}


@pytest.mark.parametrize("items", [(), ("x", "y", "z")])
@pytest.mark.parametrize("score", ["9", "44", "99", "-99", "9 - not applicable"])
def test_score_far_outside_the_scale_is_rejected(read_ratings, items, score):
    with pytest.raises(InputError, match=f"row 3: y '{score}' is far outside") as caught:
        read_ratings(f"video,x,y,z\na,3,4,2\nb,5,{score},4\nc,1,2,3\n", items)
    assert caught.value.code == "mark_out_of_range"


@pytest.mark.parametrize(
    ("text", "items", "expected_total"),
    [
        ("video,x,y,z\na,3,4,2\nb,5,9/10,4\nc,1,2,3\n", (), 18),
        ("video,x,y,z\na,3,4,7\nb,5,9,4\nc,1,2,3\n", (), 18),
        ("video,x,y,z\na,3,40,2\nb,5,90,4\nc,1,65,3\nd,2,3,2\n", ("x", "y", "z"), 99),
        ("video,errors\na,0\nb,12\nc,1\nd,2\ne,0\nf,3\ng,1\nh,2\n", (), 12),
    ],
)
def test_high_score_on_a_wider_scale_is_accepted(read_ratings, text, items, expected_total):
    assert read_ratings(text, items).compute_labels().total["b"] == expected_total


def test_rater_initials_in_headings_raise(read_ratings):
    with pytest.raises(InputError, match="scored by several raters"):
        read_ratings("video,depth_AB,depth_CD,tissue_AB,tissue_CD\na,1,2,4,4\nb,5,5,3,4\n")


def test_unknown_text_column_warns(read_ratings):
    with pytest.warns(InputWarning, match="Gewebe has no numbers"):
        read_ratings("video,x1,x2,x3,Gewebe\na,1,2,4,gut\nb,5,5,3,schlecht\n")


def test_named_rater_headings_stay_items_as_in_a_stored_rule(read_ratings):
    ratings = read_ratings("video,x_rater1,x_rater2\na,1,3\n", ("x_rater1", "x_rater2"), None, True)
    assert ratings.compute_labels().total.to_dict() == {"a": 4}


def test_one_item_name_as_a_string(read_ratings):
    assert read_ratings("video,flap,other\na,5,1\nb,2,5\n", "flap", 4).compute_labels().expert.to_dict() == {
        "a": True,
        "b": False,
    }


def test_check_lists_uncounted_columns_and_rater_agreement(surgnb, tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(ord(name)).normal(size=(4, 2)))
    (tmp_path / "ratings.csv").write_text("video,record_id,c_rater1,c_rater2\na,1,1,2\nb,2,4,5\n")
    output = surgnb("check", tmp_path, "--fps", 1).out
    assert all(text in output for text in ("from 1.5 to 4.5", "not counted as items: record_id", "Krippendorff"))


@pytest.mark.parametrize(
    ("cells", "levels", "expected"),
    [
        (["5.5", "NA", "NA", "NA", "8"], None, [5.5, 8]),
        (["Y", "N", "N/A"], None, [1, 0]),
        (["1 - poor", "3 - fair", "5 - good"], None, [1, 3, 5]),
        (["NA", "EU"], ("NA", "EU"), [0, 1]),
    ],
)
def test_outcome_cells(cells, levels, expected):
    assert parse_outcome(pd.Series(cells), Outcome("result", levels), "videos.csv")[1].tolist() == expected


def test_one_level_name_as_a_string_is_not_split_into_letters():
    with pytest.raises(InputError, match="levels='high' is one level"):
        parse_outcome(pd.Series(["high", "low"]), Outcome("result", "high"), "videos.csv")


@pytest.mark.parametrize("case", ["redcap", "rater-columns", "worded-marks", "na-cells"])
def test_user_files_match_expected_values(data, case):
    expected = pd.read_csv(data / "user-files" / case / "expected.csv", index_col="video").iloc[:, 0]
    labels = load_skill_labels(Cohort.open(data / "user-files" / case / "cohort"), requested=Outcome(expected.name))
    assert labels.table.value.to_dict() == pytest.approx(expected.to_dict(), abs=1e-4)
