"""Finding the subjects of a table, and keeping them apart from split groups."""

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, concatenate_datasets
from PIL import Image, ImageDraw
from support.runs import write_blocks

from hf_cbamr import load_data
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.origin import origin_of
from hf_cbamr.data.split_groups import find_split_groups
from hf_cbamr.data.subject_names import tidy_subjects
from hf_cbamr.ranker.score_table import read_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = 240
OWNERS = [f"U{row // 6}" for row in range(ROWS)]
TOPICS = [["sport", "art", "tech", "world", "food"][row % 5] for row in range(ROWS)]


def subjects_among_texts(columns, **options):
    table = pd.DataFrame({"text": [f"post {row}" for row in range(ROWS)], "label": np.arange(ROWS) % 2} | columns)
    return len(set(load_data(table, split=False, **options)["test"]["subject"]))


def subjects_among_scores(columns, **options):
    table = pd.DataFrame({"score": np.arange(ROWS), "label": np.arange(ROWS) % 2} | columns)
    rows = read_scores(DataOptions(table, **options)).rows
    return len(set(rows.subjects or rows.ids))


@pytest.fixture(params=[subjects_among_texts, subjects_among_scores])
def count(request):
    return request.param


@pytest.mark.parametrize(
    "name", ["user_id", "UserID", "userid", "author", "Customer No.", "lesion_id", "patient_code", "anon_user", "board"]
)
def test_a_repeating_column_of_people_or_things_gives_the_subjects(name, count):
    assert count({name: OWNERS}) == 40
    assert count({name: OWNERS}, subject_column="none") == ROWS


@pytest.mark.parametrize("name", ["site_id", "category_id", "annotator_id", "user_age", "n_users", "batch", "eye_side"])
def test_kinds_and_measures_raise_no_question(name, count):
    assert count({name: OWNERS}) == count({name: TOPICS}) == ROWS


def test_a_column_that_never_repeats_is_not_remembered():
    table = pd.DataFrame({"text": list("abcd"), "label": [0, 1] * 2, "user_id": range(4)})
    assert origin_of(load_data(table, split=False)["test"]).subject_column is None


@pytest.mark.parametrize(
    "columns",
    [
        {"subject": TOPICS},
        {"author": TOPICS},
        {"subject": [f"about {'abcdefgh'[row % 8]} and {topic}" for row, topic in enumerate(TOPICS)]},
        {"paciente_id": OWNERS},
        {"sender": OWNERS, "customer": [f"C{row % 30}" for row in range(ROWS)]},
    ],
)
def test_where_it_is_not_plain_both_answers_are_named(columns, count):
    name = next(iter(columns))
    with pytest.raises(ValueError, match=f"--subject_column {name}.*--subject_column none"):
        count(columns)
    assert count(columns, subject_column=name) == len(set(columns[name]))


def test_of_nested_columns_the_coarsest_counts(count):
    assert count({"lesion_id": [f"L{row // 2}" for row in range(ROWS)], "slide_id": OWNERS}) == 40
    assert count({"user_id": OWNERS, "subject": TOPICS}) == 40


@pytest.mark.parametrize("blank", ["", "unknown", "[deleted]", "N/A"])
def test_empty_subjects_are_never_independent(blank, count):
    owners = [blank] * 12 + OWNERS[12:]
    with pytest.raises(ValueError, match=r"12 rows have no 'user_id'.*--skip_unreadable"):
        count({"user_id": owners})
    assert count({"user_id": owners}, skip_unreadable=True) == 38
    assert count({"user_id": [blank] * ROWS}) == count({"patient": [blank] * ROWS}) == ROWS


def test_an_id_on_each_subjects_first_row_alone_is_refused(count):
    with pytest.raises(ValueError, match="200 rows have no"):
        count({"patient": ["" if row % 6 else owner for row, owner in enumerate(OWNERS)]})


def test_case_tells_generated_ids_apart_but_not_typed_ones():
    assert (
        tidy_subjects(["P1", "p1", "P1", "Ann Lee", "ann  lee", "007", "7.0"])
        == ["P1"] * 3 + ["Ann Lee"] * 2 + ["007"] * 2
    )
    generated = [f"u_{first}{second}" for first in "abcABC" for second in "xyzXYZ"]
    assert tidy_subjects(generated) == generated


def test_ids_may_start_again_in_each_split(count):
    assert count({"id": [*range(200), *range(40)], "split": ["train"] * 200 + ["test"] * 40}) == ROWS


def test_a_common_text_ties_no_subjects_together():
    texts = ["thanks" if row % 3 == 0 else f"post {row}" for row in range(ROWS)]
    splits = load_data(pd.DataFrame({"text": texts, "label": np.arange(ROWS) // 6 % 2, "user": OWNERS}))
    assert [len(set(rows["subject"])) for rows in splits.values()] == [28, 6, 6]


def test_one_record_under_two_names_stays_on_one_side_but_a_placeholder_ties_nobody():
    subjects = [*"ab", *"cdefghij"]
    assert find_split_groups(subjects, ["scan"] * 2 + ["blank"] * 8, [True] * 10) == ["a", "a", *"cdefghij"]
    chain = [f"s{(row + 1) // 2:02}" for row in range(40)]
    assert find_split_groups(chain, [f"image {row // 2}" for row in range(40)], [True] * 40) == chain


def test_a_common_text_does_not_push_other_rows_out_of_a_split():
    table = pd.DataFrame(
        {"text": ["hello"] * 100 + [f"post {row}" for row in range(400)], "label": [0] * 300 + [1] * 200}
    )
    for seed in range(12):
        test = load_data(table, seed=seed)["test"].to_pandas()
        assert test[test["text"] != "hello"]["label"].value_counts().tolist() == pytest.approx([30, 30], abs=1)


def test_parts_under_a_fixed_camera_are_not_tied_together_but_copies_elsewhere_are(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(60):
        picture = Image.new("L", (96, 96), 40)
        x, y = rng.integers(-1, 2, 2)
        ImageDraw.Draw(picture).ellipse([12 + x, 12 + y, 84 + x, 84 + y], fill=170)
        (tmp_path / f"parts/{number % 2}").mkdir(parents=True, exist_ok=True)
        noisy = np.asarray(picture) + rng.normal(0, 2, (96, 96))
        Image.fromarray(noisy.astype(np.uint8)).save(tmp_path / f"parts/{number % 2}/{number}.png")
    assert len(set(load_data(tmp_path / "parts", split=False)["test"]["subject"])) == 60
    for size in range(32, 80, 8):
        write_blocks(tmp_path / "photos", (10, 10), size=size)
    assert len(set(load_data(tmp_path / "photos", split=False)["test"]["subject"])) == 20


def reversed_rows(reverse=True):
    table = pd.DataFrame({"text": list("abcdef"), "label": ["ok", "mild", "ill"] * 2, "writer": list("xxyyzz")})
    return load_data(table, labels=["ok", "mild", "ill"], subject_column="writer", reverse=reverse, split=False)["test"]


@pytest.mark.parametrize("route", ["parquet", "pandas", "csv", "columns dropped"])
def test_the_origin_survives_a_round_trip(route, tmp_path):
    rows = reversed_rows()
    if route == "parquet":
        rows.to_parquet(source := tmp_path / "rows.parquet")
    elif route == "csv":
        rows.to_pandas().to_csv(source := tmp_path / "rows.csv", index=False)
    else:
        source = Dataset.from_pandas(rows.to_pandas()) if route == "pandas" else rows.remove_columns("cbamr_origin")
        assert origin_of(source).reverse
    for options in ({}, {"reverse": True}, {"labels": ["ok", "mild", "ill"], "reverse": True}):
        again = load_data(source, split=False, **options)["test"]
        assert origin_of(again) == origin_of(rows) and again[:] == rows[:]


def test_origins_that_conflict_are_refused():
    plain, turned = (Dataset.from_pandas(reversed_rows(reverse).to_pandas()) for reverse in (False, True))
    for other in (plain, plain.remove_columns("cbamr_origin")):
        with pytest.raises(ValueError, match="reverse"):
            origin_of(concatenate_datasets([turned, other]))


def test_digests_are_no_subjects_when_the_origin_is_lost():
    rows = load_data(pd.DataFrame({"text": list("aaabcd"), "label": [0, 0, 0, 0, 1, 1]}), split=False)["test"]
    again = load_data(rows.to_pandas().drop(columns="cbamr_origin"), split=False)["test"]
    assert origin_of(again) == origin_of(rows)
