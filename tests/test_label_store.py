import csv
import json
import os
import random
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from hf_cbamr.data.label_store import STORE_FILE, Draw, LabelStore, RowKey, Sheet

SHEET = Sheet("to_label.csv", Draw.CHOSEN, input_columns=("text",))
KEYS = [RowKey(f"{row:03}", f"c{row}") for row in range(6)]


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def save(path, rows, labels=None):
    rows = [row | {"label": (labels or {}).get(place, row["label"])} for place, row in enumerate(rows)]
    if path.suffix == ".xlsx":
        pd.DataFrame(rows).to_excel(path, index=False)
    else:
        pd.DataFrame(rows).to_csv(path, index=False)


def run(folder):
    """Open the store as a command does, and return each row's label by its place."""
    store = LabelStore(folder, SHEET)
    store.write_sheet()
    labels = store.labels(*Draw)
    assert [row["label"] for row in read(store.sheet_path) if row["label"]] == list(labels.values())
    return {KEYS.index(key): label for key, label in labels.items()}


@pytest.fixture
def sheet(tmp_path):
    store = LabelStore(tmp_path, SHEET)
    store.ask({key: {"text": f"=message {key.id} é"} for key in KEYS}, Draw.RANDOM)
    store.write_sheet()
    return store.sheet_path


@pytest.mark.parametrize("name", ["to_label.csv", "to_label.xlsx", "Copy of to_label (2).csv"])
@pytest.mark.parametrize("has_codes", [True, False])
def test_a_copy_types_corrects_and_erases(name, has_codes, sheet, tmp_path):
    rows = read(sheet)
    if not has_codes:
        rows = [{"id": row["id"], "label": ""} for row in rows]
    for labels in ({0: "a", 1: "a", 2: "a"}, {0: "b", 1: "a"}, {0: "a", 1: "a"}):
        if has_codes and name == sheet.name:  # Everybody shares it, so it must be opened anew to erase.
            rows = [row | {"label": ""} for row in read(sheet)]
        save(tmp_path / name, rows, labels)
        assert run(tmp_path) == labels
        assert run(tmp_path) == labels


def test_an_old_copy_undoes_nothing(sheet, tmp_path):
    old = read(sheet)
    save(sheet, old, {0: "a", 1: "a", 2: "a"})
    run(tmp_path)
    save(sheet, read(sheet), {0: "b", 1: ""})
    run(tmp_path)
    LabelStore(tmp_path, SHEET).add({KEYS[3]: "b"})
    save(sheet, old, {0: "a", 1: "a", 2: "a", 4: "a"})
    save(tmp_path / "to_label.xlsx", old, {0: "a", 1: "a", 2: "a"})
    assert run(tmp_path) == {0: "b", 2: "a", 3: "b", 4: "a"}


def test_two_people_may_save_their_halves_under_one_name(sheet, tmp_path):
    rows = read(sheet)
    save(sheet, rows, {0: "a", 1: "a"})
    run(tmp_path)
    save(sheet, rows, {2: "b", 3: "b"})
    with pytest.warns(UserWarning, match="another person's copy"):
        assert run(tmp_path) == {0: "a", 1: "a", 2: "b", 3: "b"}
    save(sheet, read(sheet), dict.fromkeys(range(6), ""))
    assert run(tmp_path) == {}


def test_copies_that_disagree_are_named(sheet, tmp_path):
    save(tmp_path / "to_label.xlsx", read(sheet), {0: "b"})
    save(sheet, read(sheet), {0: "a"})
    with pytest.raises(ValueError, match=r"'a' in .*csv, line 2 and 'b' in .*xlsx"):
        run(tmp_path)


def test_copies_that_disagree_on_different_days_stop_until_they_agree(sheet, tmp_path):
    rows = read(sheet)
    save(tmp_path / "to_label_ann.csv", rows, {0: "a"})
    run(tmp_path)
    save(tmp_path / "to_label_bob.csv", rows, {0: "b", 1: "b"})
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'000' is 'b' in .*bob.csv, line 2, but 'a' .* both there and in"):
            run(tmp_path)
    save(sheet, read(sheet), {0: "b"})
    assert run(tmp_path) == {0: "b", 1: "b"}


@pytest.mark.parametrize("new", [{}, {5: "b"}])
def test_a_sheet_from_the_middle_of_the_work_erases_nothing(new, sheet, tmp_path):
    rows = read(sheet)
    typed = dict.fromkeys(range(5), "a")
    save(sheet, rows, typed)
    run(tmp_path)
    save(sheet, rows, dict.fromkeys(range(3), "a") | new)
    with pytest.warns(UserWarning, match="was kept: '003', '004'"):
        assert run(tmp_path) == typed | new


@pytest.mark.parametrize(
    ("name", "lacking", "new"),
    [("to_label.csv", 1, {}), ("to_label_all.csv", 1, {5: "b"}), ("to_label_all.csv", 2, {})],
)
def test_a_stale_copy_erases_nothing_however_few_labels_it_lacks(name, lacking, new, sheet, tmp_path):
    rows = read(sheet)
    typed = dict.fromkeys(range(5), "a")
    save(tmp_path / name, rows, typed)
    run(tmp_path)
    save(tmp_path / name, rows, dict.fromkeys(range(5 - lacking), "a") | new)
    with pytest.warns(UserWarning, match=r"'004'\. To change or erase that, open to_label.csv anew"):
        assert run(tmp_path) == typed | new
    save(sheet, read(sheet), {4: ""})
    assert 4 not in run(tmp_path)


def test_a_second_person_who_saves_over_the_first_does_not_overrule_them(sheet, tmp_path):
    rows = read(sheet)
    save(sheet, rows, {0: "a", 1: "a", 2: "a"})
    run(tmp_path)
    save(sheet, rows, {2: "b", 3: "b"})
    with pytest.raises(ValueError, match=r"'002' is 'b' .* Type 'a' there"):
        run(tmp_path)
    save(sheet, rows, {2: "a", 3: "b"})
    assert run(tmp_path) == {0: "a", 1: "a", 2: "a", 3: "b"}


@pytest.mark.parametrize("old_label", ["a", ""])
def test_a_backup_under_a_new_name_undoes_nothing_and_is_named(old_label, sheet, tmp_path):
    rows = read(sheet)
    for label in ("a", "b"):
        save(tmp_path / "to_label_ann.csv", rows, {0: label, 1: "a"})
        run(tmp_path)
    save(tmp_path / "to_label_ann (Monday).csv", rows, {0: old_label, 1: "a"})
    with pytest.warns(UserWarning, match=r"Monday.* was kept: '000'\."):
        assert run(tmp_path) == {0: "b", 1: "a"}


@pytest.mark.parametrize("seed", range(6))
def test_no_label_goes_unless_it_was_changed_in_the_fresh_sheet_or_is_named(seed, sheet, tmp_path, monkeypatch):
    """Any earlier version of any file is edited, and saved under any name."""
    monkeypatch.setattr("hf_cbamr.data.label_store.merge.some_of", ", ".join)
    rng = random.Random(seed)
    versions = [read(sheet)]
    stored = {}
    for _ in range(20):
        path = tmp_path / rng.choice([sheet.name, "to_label_ann.csv", "to_label_bo.csv"])
        place = rng.randrange(6)
        original = rng.choice(versions)
        save(path, original, {place: rng.choice(["", "a", "b"])})
        versions.append(read(path))
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                labels = run(tmp_path)
            except ValueError as error:
                assert "was typed in another copy" in str(error)
                path.unlink()
                labels = run(tmp_path)
                assert labels == stored
        said = " ".join(str(warning.message) for warning in caught)
        for changed in (row for row, label in stored.items() if labels.get(row) != label):
            code = original[changed]["row_code"]
            first_with_code = next(rows[changed] for rows in versions if rows[changed]["row_code"] == code)
            was_shown = first_with_code["label"] == stored[changed]
            assert was_shown or f"'{KEYS[changed].id}' from '{stored[changed]}'" in said
        stored = labels
        versions.append(read(sheet))


@pytest.mark.parametrize("name", ["to_labelAnn.csv", "TO LABELS.csv", "to_label.txt"])
def test_a_copy_is_found_by_any_name_that_holds_the_sheets(name, sheet, tmp_path):
    pd.DataFrame(read(sheet)).assign(label="a").to_csv(tmp_path / name, sep="\t", encoding="utf-16", index=False)
    (tmp_path / "to_label notes.txt").write_text("Label them, please,\nby Friday")
    (tmp_path / "to_label.numbers").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="numbers cannot be read"):
        assert run(tmp_path) == dict.fromkeys(range(6), "a")


def test_an_unreadable_copy_stops_the_run_until_it_is_exported(sheet, tmp_path):
    os.utime(sheet, (0, 0))
    original = tmp_path / "to_label.numbers"
    original.write_bytes(b"PK")
    with pytest.raises(ValueError, match="export it as CSV"):
        run(tmp_path)
    pd.DataFrame(read(sheet)).assign(label="a").to_csv(sheet, index=False)
    with pytest.warns(UserWarning, match="numbers cannot be read"):
        assert run(tmp_path) == dict.fromkeys(range(6), "a")
    assert original.read_bytes() == b"PK"


def test_a_refused_label_is_named_and_leaves_nothing_behind(sheet, tmp_path):
    def check_labels(labels):
        if "typo" in labels:
            raise ValueError("No such class.")

    store = LabelStore(tmp_path, SHEET, check_labels=check_labels)
    before = (tmp_path / STORE_FILE).read_bytes()
    copy = tmp_path / "to_label_ann.csv"
    save(copy, read(sheet), {0: "a", 1: "typo"})
    for take_in in (store.read_sheets, store.write_sheet, lambda: store.import_sheet(copy, Draw.RANDOM)):
        with pytest.raises(ValueError, match=r"ann.csv, line 3 \('001'\): No such class"):
            take_in()
    assert (tmp_path / STORE_FILE).read_bytes() == before


def test_what_a_table_has_said_follows_its_rows_to_their_inputs(tmp_path):
    store = LabelStore(tmp_path, SHEET)
    table = tmp_path / "mine.csv"
    table.write_text("id,label\n000,a\n001,a\n002,a\n")
    store.import_sheet(table, Draw.RANDOM)
    store.move({RowKey(key.id): key for key in KEYS[:3]})
    store.add({KEYS[0]: "b"})
    table.write_text("id,label\n000,a\n001,\n002,a\n")
    for path in (table, shutil.copy(table, tmp_path / "mine again.csv")):
        store.import_sheet(path, Draw.RANDOM)
        assert store.labels(Draw.RANDOM) == {KEYS[0]: "b", KEYS[2]: "a"}


def test_a_label_does_not_move_over_another(sheet, tmp_path):
    store = LabelStore(tmp_path, SHEET)
    store.add({KEYS[0]: "a", KEYS[1]: "b"})
    with pytest.raises(ValueError, match="'a' as '000' and 'b' as '001'"):
        store.move({KEYS[0]: KEYS[1]})


def test_deleted_rows_and_added_columns_come_back(sheet, tmp_path):
    save(sheet, [row | {"comment": "hm", "empty": ""} for row in read(sheet)], {0: "a"})
    run(tmp_path)
    sheet.write_text("id,label\n")
    assert run(tmp_path) == {0: "a"}
    assert [(row["comment"], row["empty"]) for row in read(sheet)] == [("hm", "")] * 6


def test_a_label_stays_with_the_text_beside_it(sheet, tmp_path):
    rows = read(sheet)
    save(sheet, [row | {"text": other["text"]} for row, other in zip(rows, rows[::-1], strict=True)], {0: "a"})
    with pytest.raises(ValueError, match="only some columns sorted"):
        run(tmp_path)
    save(sheet, [row | {"id": other["id"]} for row, other in zip(rows, rows[::-1], strict=True)], {0: "a"})
    assert run(tmp_path) == {0: "a"}
    save(sheet, [row | {"text": row["text"].replace("é", "?")} for row in read(sheet)], {1: "b"})
    assert run(tmp_path) == {0: "a", 1: "b"}


@pytest.mark.parametrize("step", ["replace", "link"])
def test_a_sheet_that_is_saved_during_the_swap_counts(step, sheet, tmp_path, monkeypatch):
    rows = read(sheet)
    save(sheet, rows, {0: "a"})
    original = getattr(os, step)

    def save_first(*paths):
        monkeypatch.undo()
        save(sheet, rows, {0: "a", 1: "b"})
        original(*paths)

    monkeypatch.setattr(os, step, save_first)
    assert run(tmp_path) == {0: "a", 1: "b"}
    assert {path.name for path in tmp_path.glob("[!.]*")} == {STORE_FILE, sheet.name}


def test_a_line_that_is_torn_anywhere_loses_no_other(sheet, tmp_path):
    path = tmp_path / STORE_FILE
    LabelStore(tmp_path, SHEET).add({KEYS[0]: "a"})
    before = path.read_bytes()
    LabelStore(tmp_path, SHEET).add({KEYS[1]: "b"})
    whole = path.read_bytes()
    for end in range(len(before), len(whole) - 1):
        path.write_bytes(whole[:end])
        LabelStore(tmp_path, SHEET).add({KEYS[2]: "c"})
        assert LabelStore(tmp_path, SHEET).labels(Draw.RANDOM) == {KEYS[0]: "a", KEYS[2]: "c"}
        assert path.read_bytes().startswith(whole[:end])


def test_a_damaged_or_newer_store_is_refused(sheet, tmp_path):
    path = tmp_path / STORE_FILE
    whole = path.read_bytes()
    path.write_bytes(whole[1:])
    with pytest.raises(ValueError, match="damaged"):
        LabelStore(tmp_path, SHEET)
    path.write_bytes(whole + json.dumps({"format_version": 2}).encode())
    with pytest.raises(ValueError, match="Upgrade"):
        LabelStore(tmp_path, SHEET)


def test_writers_at_once_lose_nothing(sheet, tmp_path):
    def label(key):
        store = LabelStore(tmp_path, SHEET)
        for turn in range(5):
            store.add({key: str(turn)})
        store.write_sheet()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(label, KEYS))
    assert run(tmp_path) == dict.fromkeys(range(6), "4")


def test_how_a_row_was_drawn_travels_with_the_sheet(sheet, tmp_path):
    save(sheet, [*read(sheet), {"id": "own", "text": "added", "label": "b"}], {0: "a"})
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    shutil.copy(sheet, elsewhere)
    store = LabelStore(elsewhere, SHEET, read_only=True)
    store.read_sheets()
    assert store.labels(Draw.RANDOM) == {KEYS[0]: "a"}
    assert list(store.labels(Draw.CHOSEN).values()) == ["b"]
    assert [path.name for path in elsewhere.iterdir()] == [sheet.name]


def test_a_table_of_the_users_own_labels_what_its_ids_stand_for_now(sheet, tmp_path):
    store = LabelStore(tmp_path, SHEET)
    table = tmp_path / "mine.csv"
    for content, label in (("monday", "a"), ("friday", "b")):
        table.write_text(f"id,truth,label\nx,{label},guess\n")
        store.import_sheet(table, Draw.RANDOM, label_column="truth", keys={"x": RowKey("x", content)})
    store.write_sheet()
    store.write_sheet()
    assert store.labels(Draw.RANDOM) == {RowKey("x", "monday"): "a", RowKey("x", "friday"): "b"}


@pytest.mark.parametrize("seed", range(4))
def test_the_last_edit_of_each_row_counts_whatever_else_is_saved(seed, sheet, tmp_path):
    """Three people keep copies of any age. Each edits only cells that show the present label, and saves all others."""
    rng = random.Random(seed)
    copies = {tmp_path / name: read(sheet) for name in (sheet.name, "to_label_ann.csv", "to_label_bo.csv")}
    expected = {}
    for turn in range(25):
        path = rng.choice(list(copies))
        if rng.random() < 0.3:
            copies[path] = read(sheet)
        place = rng.randrange(6)
        row = copies[path][place]
        if rng.random() < 0.2:
            expected[place] = f"page {turn}"
            LabelStore(tmp_path, SHEET).add({KEYS[place]: expected[place]})
        elif row["label"] == expected.get(place, ""):
            expected[place] = rng.choice(["", f"typed {turn}"])
            if path == sheet and not expected[place]:  # Everybody shares it, so it must be opened anew to erase.
                copies[path] = read(sheet)
            copies[path][place]["label"] = expected[place]
        save(path, copies[path])
        assert run(tmp_path) == {place: label for place, label in expected.items() if label}
