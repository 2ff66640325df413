"""Finding the subjects of a table, and keeping them apart from split groups."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, concatenate_datasets
from PIL import Image, ImageDraw
from support.runs import write_blocks

from hf_cbamr import load_data
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.origin import origin_of
from hf_cbamr.data.raw_rows import as_raw_rows
from hf_cbamr.data.split_groups import find_split_groups
from hf_cbamr.data.subject_names import tidy_subjects
from hf_cbamr.data.subjects import RememberedColumn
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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "name", ["patient_nbr", "user_index", "user_screen_name", "screen_name", "created_by", "USUBJID", "PTID"]
)
def test_a_person_is_found_under_other_names_and_said_so(name, count):
    with pytest.warns(UserWarning, match=f"{name}' gives 40 subjects"):
        assert count({name: OWNERS}) == 40


@pytest.mark.parametrize("name", ["length_of_stay", "age_at_scan", "reviews_per_user", "total_parts", "last_visit"])
def test_a_measurement_is_no_subject(name, count):
    assert count({name: np.random.default_rng(0).integers(40, size=ROWS)}) == ROWS


def test_codes_of_any_name_raise_the_question_only_if_their_rows_are_alike(count):
    with pytest.raises(ValueError, match="--subject_column cow"):
        count({"cow": OWNERS, "label": np.arange(ROWS) // 6 % 2})
    assert count({"cow": np.random.default_rng(0).permutation(OWNERS)}) == ROWS


def test_a_column_that_crosses_the_subjects_or_never_repeats_hides_none(count):
    with pytest.raises(ValueError, match="lesion_id"):
        count({"lesion_id": OWNERS, "reviewer": [f"R{row % 100}" for row in range(ROWS)]})
    assert count({"speaker_id": OWNERS, "participant_id": range(ROWS)}) == 40


@pytest.mark.parametrize("placeholder", ["0", "-1", "guest"])
def test_a_placeholder_is_an_empty_subject(placeholder, count):
    with pytest.raises(ValueError, match="60 rows have no"):
        count({"user_id": [placeholder] * 60 + OWNERS[60:]})
    assert count({"user_id": np.arange(ROWS) // 6}) == 40, "0 is an id like the others here"


def test_a_rankers_none_answers_only_questions(count):
    assert count({"subject": TOPICS}, subject_column=RememberedColumn("none")) == ROWS
    with pytest.raises(ValueError, match="--subject_column patient_id"):
        count({"patient_id": OWNERS}, subject_column=RememberedColumn("none"))


def independent_outcomes():
    rng = np.random.default_rng(0)
    return {"label": rng.integers(2, size=ROWS), "score": rng.normal(size=ROWS)}


def test_ids_that_start_again_in_each_batch_are_subjects_only_if_their_rows_are_alike(count):
    ids = np.arange(ROWS) % 40
    assert count({"id": ids} | independent_outcomes()) == ROWS
    assert count({"id": ids, "label": ids % 2}) == 40


def test_patient_numbers_that_start_again_at_each_site_raise_a_question(count):
    columns = {"patient_id": np.arange(ROWS) // 2 % 40, "site": np.arange(ROWS) // 80}
    with pytest.raises(ValueError, match="start again for each 'site'"):
        count(columns | independent_outcomes())
    assert count(columns | {"label": columns["patient_id"] % 2}) == 40


def test_names_in_mixed_case_that_are_also_typed_in_lower_case_are_one():
    names = [first + second for first in ("cool", "dark", "Big", "Old") for second in ("Cat", "Dog")]
    assert len(set(tidy_subjects([*names, *map(str.lower, names)]))) == 8


def test_scores_beside_loaded_rows_keep_their_copies_and_their_direction():
    table = pd.DataFrame({"text": list("aaabcd"), "label": ["ok"] * 4 + ["ill"] * 2})
    rows = load_data(table, labels=["ok", "ill"], reverse=True, split=False)["test"].to_pandas().assign(score=range(6))
    with pytest.raises(ValueError, match=r"--reverse.*towards the class 'ill'"):
        read_scores(DataOptions(rows))
    scored = read_scores(DataOptions(rows, reverse=True)).rows
    assert scored.label_names == ["ill", "ok"] and scored.labels.tolist() == rows["label"].tolist()
    assert scored.repeats.tolist() == [0, 1, 2, 0, 0, 0]


def test_the_direction_survives_another_name_for_the_labels():
    rows = reversed_rows()
    again = load_data(rows.to_pandas().rename(columns={"label": "target"}), split=False)["test"]
    assert again[:] == rows[:]


def test_a_trainers_rows_keep_their_subjects_in_any_form():
    loaded = load_data(
        pd.DataFrame({"text": [f"post {row}" for row in range(ROWS)], "label": np.arange(ROWS) % 2}), split=False
    )["test"]
    numbers = np.arange(ROWS) // 6
    as_dicts = [{"text": f"post {row}", "label": row % 2, "patient_id": numbers[row]} for row in range(ROWS)]
    under_ids = Dataset.from_list(as_dicts).rename_column("patient_id", "id")
    for rows in (loaded.add_column("patient_id", numbers), as_dicts, under_ids):
        assert len(set(as_raw_rows(rows, "text", asks=True)["subject"])) == 40


def test_a_rankers_column_hides_no_people_and_no_topics(count):
    lesions = [f"L{row}" for row in range(ROWS)]
    for columns, remembered in (
        ({"lesion_id": lesions, "patient_id": OWNERS}, "lesion_id"),
        ({"subject": TOPICS}, "subject"),
        ({"patient_id": TOPICS}, "none"),
        ({"id": OWNERS}, "none"),
    ):
        with pytest.raises(ValueError, match=f"--subject_column {list(columns)[-1]}"):
            count(columns, subject_column=RememberedColumn(remembered))


def test_a_pool_of_scores_must_have_the_rankers_subjects():
    data = DataOptions(pd.DataFrame({"score": range(ROWS), "author": OWNERS}), labels=[0, 1])
    with pytest.raises(ValueError, match="counts subjects by the column 'user_id'"):
        read_scores(replace(data, subject_column=RememberedColumn("user_id")), labelled=False)


@pytest.mark.parametrize("name", ["eid", "RID", "group_id", "nhs_number", "hospital_number"])
def test_numbers_of_any_name_raise_the_question_if_they_are_ids_and_not_measurements(name, count):
    numbers = np.arange(ROWS) // 6
    with pytest.raises(ValueError, match=f"--subject_column {name}"):
        count({name: numbers, "label": np.random.default_rng(0).integers(2, size=40)[numbers]})
    assert count({name: numbers, "label": numbers // 20}) == ROWS


@pytest.mark.parametrize(("name", "values"), [("student", ["Yes", "No"]), ("speaker", ["agent", "customer"])])
def test_roles_raise_no_question(name, values, count):
    assert count({name: values * (ROWS // 2)}) == ROWS
