"""Markers are planted in all that is private, and every route that uploads is searched for them."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.hub_server import WRITE_TOKEN, running_hub
from support.rankers import read_csv
from support.runs import quick_reports, train, write_blocks
from support.stored import FORMAT_2, restore, write_inputs
from support.tiny import save_base_model, text_rows
from support.training import config

from hf_cbamr import CBAMRTrainer, Ranker, load_data, workflows
from hf_cbamr.artifacts.redaction import public_command
from hf_cbamr.cli.main import main
from hf_cbamr.provenance.overlap import Overlap
from hf_cbamr.provenance.seen import ADDED_LATER, LEARNT, SeenRows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def files_with(marker, files):
    return [name for name, content in files.items() if marker.encode() in content]


def on_disk(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["text", "timm"])
def test_no_route_uploads_or_stores_a_secret(kind, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    (home := tmp_path / "SECRET-user").mkdir()
    if kind == "text":
        rows = pd.DataFrame(text_rows(120)).assign(text=lambda rows: "the film was good SECRET " + rows["text"])
    else:
        paths = sorted(Path(write_blocks(home / "photos", (60, 60))).glob("*/*"))
        rows = pd.DataFrame({"image": paths, "label": [path.parent.name for path in paths]})
    number = rows.index.astype(str)
    rows = rows.assign(id="SECRET-id" + number, patient=np.where(rows.index % 4, "SECRET-p" + number, "SECRET-often"))
    # The smaller of the other sites is withheld too, or the totals would give the secret one away.
    sites = np.select([rows.index % 4 == 0, rows.index % 20 < 8], ["SECRET-site", "SECRET-cover"], "large-site")
    rows.assign(site=sites, split=np.where(rows.index % 4 < 2, "test", "train")).to_csv(home / "rows.csv")
    (home / "photos").mkdir(exist_ok=True)
    base, sharing = save_base_model(kind, home / "base"), {"push_to_hub": True, "hub_token": WRITE_TOKEN}
    with running_hub(tmp_path / "hub") as hub:
        options = {
            "model": base,
            "group_columns": ["site"],
            "data_dir": str(home / "photos"),
            "save_steps": 1,
            "target_fpr": 0.4,
        }
        train(home / "rows.csv", home / "run", **options, **sharing, hub_model_id="owner/train")
        workflows.push(home / "run", "owner/command")
        Ranker.from_pretrained(home / "run").push_to_hub("owner/python")
        workflows.calibrate(home / "run", home / "rows.csv", fpr=0.5, output_dir=home / "again")
        workflows.push(home / "again", "owner/again")
        if kind == "timm":
            workflows.export(home / "run", output_dir=home / "onnx")
            workflows.push(home / "onnx", "owner/onnx")
        args = config(home / "run/more", max_steps=1, save_steps=1, hub_model_id="owner/trainer", **sharing)
        trainer = CBAMRTrainer(base, args, train_dataset=load_data(home / "rows.csv")["train"])
        trainer.train(), trainer.save_model()

        assert len(hub.repos) == 5 + (kind == "timm") and all(repo.private for repo in hub.repos.values())
        for _, name in hub.repos:
            for marker in ("SECRET", str(tmp_path), WRITE_TOKEN):
                assert not files_with(marker, hub.files(name)), (name, marker)
        assert set(files_with("large-site", hub.files("owner/train"))) == {"README.md", "results.json"}
        published = Ranker.from_pretrained("owner/train")
        assert published.calibration.basis == "checked" and published.results.ranking is not None
        main(["push", str(home / "run"), "owner/open", "--public"])
        assert not hub.repos["model", "owner/open"].private
    assert "SECRET-site" in (home / "run/results.json").read_text()
    assert not files_with(WRITE_TOKEN, on_disk(home))


def test_a_stored_command_loses_its_folders_and_nothing_else():
    stored = (
        r"train --dataset me/x.csv --labels n/a b --data_dir 'C:\me\scans' --output_dir=/me/run --model a/b --seed -1"
    )
    expected = "train --dataset x.csv --labels n/a b --data_dir scans --model a/b --seed -1"
    assert public_command(stored, {"--dataset": "x.csv", "--model": "a/b"}) == expected


def test_a_stored_record_finds_copies_and_holds_no_picture(tmp_path):
    originals, copies, others = (
        load_data(write_blocks(tmp_path / name, **how), split=False)["test"]
        for name, how in (("a", {}), ("b", {"size": 48, "suffix": "webp"}), ("c", {"seed": 1}))
    )
    content = SeenRows.of(originals, "train", LEARNT).to_bytes()
    record = SeenRows.from_bytes(content, tmp_path)
    in_memory, from_disk = (Overlap.of(seen, copies).is_known for seen in (SeenRows.of(originals), record))
    assert from_disk.sum() >= in_memory.sum() > 40 and not Overlap.of(record, others).is_known.any()
    assert all(array.dtype != np.uint8 or array.ndim == 1 for array in np.load(io.BytesIO(content)).values())
    bits = np.unpackbits(record.hashes.view(np.uint8))
    assert abs(bits.mean() - 0.5) < 0.01  # digests, and no measurements


def test_saving_an_older_ranker_drops_its_pictures_and_still_knows_its_rows(tmp_path):
    write_inputs(tmp_path)
    Ranker.from_pretrained(restore("run", tmp_path / "run", source=FORMAT_2)).save_pretrained(tmp_path / "copy")
    old, new = (np.load(tmp_path / name / "_seen_rows.npz") for name in ("run", "copy"))
    assert "sketches" not in new and len(new["hashes"]) == len(old["sketches"]) and len(new["learnt_ids"])
    assert all((old[name] == new[name]).all() for name in ("names", "splits"))
    assert (old["uses"] == new["uses"] & ~np.uint8(ADDED_LATER)).all()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_the_cache_is_its_owners_alone_also_if_it_was_open(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CBAMR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache/features").mkdir(mode=0o755, parents=True)
    load_data(shutil.make_archive(tmp_path / "scans", "zip", write_blocks(tmp_path / "photos", (8, 8))))
    assert {path.stat().st_mode & 0o77 for path in (tmp_path / "cache").iterdir()} == {0}


@pytest.mark.parametrize("options", [{}, {"overwrite": True, "save_total_limit": 1}])
def test_training_deletes_only_what_it_wrote(options, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    kept = [tmp_path / "run" / name for name in ("checkpoint-2-best/config.json", "checkpoint-old/model.safetensors")]
    kept += [tmp_path / "run/checkpoint-1/notes.txt"] if options else []
    for path in kept:
        path.parent.mkdir(parents=True), path.write_text("keep")
    train(write_blocks(tmp_path / "photos"), tmp_path / "run", max_steps=4, **options)
    assert all(path.exists() for path in kept) and not (tmp_path / "run/checkpoint-1/config.json").exists()


def test_a_second_audit_keeps_what_was_typed(tmp_path):
    rows, listed = pd.DataFrame(text_rows(60)).assign(id=[f"r{n}" for n in range(60)]), tmp_path / "audit/audit.csv"
    options = {"model": save_base_model("text", tmp_path / "base"), "output_dir": listed.parent, "overwrite": True}
    workflows.audit(rows, **options)
    typed = pd.read_csv(listed, dtype=str).set_index("id")
    typed.loc[["r0", "r59"], "corrected"], typed.loc["r1", "Notes"] = "2", "ask again"
    typed.to_csv(listed, sep=";")
    workflows.audit(rows[:50], **options)
    found = {
        row["id"]: (row["corrected"], row["Notes"]) for row in read_csv(listed) if row["corrected"] or row["Notes"]
    }
    assert found == {"r0": ("2", ""), "r59": ("2", ""), "r1": ("", "ask again")}
