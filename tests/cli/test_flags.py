"""No flag is accepted and dropped: each changes what its command leaves, or a message says why it does not.

Every flag of every command must have a line here. `TrainingArguments`' own are the Trainer's to honour.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import re
import shlex
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from support.runs import quick_reports, write_blocks
from support.tiny import save_base_model
from transformers import TrainingArguments

from hf_cbamr.cli import commands
from hf_cbamr.cli.main import NAMES, main
from hf_cbamr.fitting.options import OF_THE_RANKER

pytestmark = pytest.mark.slow

DATA = {
    "dataset": "other.csv",
    "data_dir": "elsewhere",
    "labels": "2 1 0",
    "bins": "1",
    "label_column": "second",
    "input_column": "twin",
    "subject_column": "who",
    "group_columns": "site",
    "reverse": "",
    "skip_unreadable": ("", "--dataset broken.csv"),
    "split_seed": "1",
    "encoding": ("cp1252", "--dataset latin.csv"),
}
RUNNING = {"revision": "v1", "device": "abacus", "batch_size": "0"}
OUTPUT = {"output_dir": "moved", "overwrite": ("", "--output_dir taken")}
CBAMR = {"sigma": "0.05", "gamma": "1", "cache_size": "2", "rank_by": "similarity", "surrogate": "hinge"}
CBAMR |= {"pointwise_weight": "0", "cut_weights": "1 3"}
TRAINING = DATA | CBAMR | OUTPUT
TRAINING |= {
    "preset": "paper",
    "config": "more.yaml",
    "model": "test_resnet --no_pretrained",
    "pretrained": "false",
    "no_pretrained": "",
    "image_size": "40",
    "max_train_samples": "39",
    "frozen": "",
    "depth": "1",
    "trainable_blocks": "1",
    "time_budget": "5",
    "teacher": "run",
    "mirror": "",
    "target_fpr": "0.5",
    "target_fnr": "0.4",
    "cuts": "2",
    "calibration_size": ("0.2", "--allow_uncertified"),
    "confidence": "0.6",
    "allow_uncertified": ("", "--target_fpr 0.001"),
    "rows_are_new": ("", "--model recordless"),
    "certify_each": "class",
    "rate_per": "row",
    "decide_per": ("subject", "--subject_column who --allow_uncertified"),
    "cross_fit": "2",
    "prevalence": "0.01",
    "thumbnails": "",
    "num_threads": "0",
    "loss": "fh",
    "head": "shared",
    "fairness": ("roc", "--group_columns site"),
    "fairness_column": "site",
    "fairness_weight": "1",
    "augment": "none",
    "pixel_window": "0 100",
    "resume_from_checkpoint": "nowhere",
    "hub_model_id": "owner/name",
    "corrections": "corrections.csv",
}
TINY = "--dataset rows.csv --model base --preset fast --bf16 false --target_fpr 0.4 --output_dir out --max_steps 2"
TINY += " --image_size 32 --per_device_train_batch_size 16 --disable_tqdm true --save_strategy no --warmup_steps 0"
HELD_OUT = DATA | RUNNING | OUTPUT | {"split": "validation", "prevalence": "0.01"}
HELD_OUT |= {"rows_are_new": ("", "--data_dir elsewhere"), "data_dir": ("elsewhere", "--rows_are_new")}
HELD_OUT["split"] = ("test", "--dataset other.csv")

# Values that show a flag to be read by the words of their refusal.
REFUSALS = {"revision": "no revision 'v1'", "device": "'abacus' is not available", "batch_size": "batch_size must"}
REFUSALS |= {"num_threads": "num_threads must", "resume_from_checkpoint": "nowhere is not a whole checkpoint"}
REFUSALS |= {"fairness_weight": "no effect", "text": "--text does not apply", "monitor input_column": "'absent'"}
REFUSALS |= {f"{command} labels": "Leave out --labels" for command in ("calibrate", "evaluate")}
REFUSALS |= {f"{command} reverse": "keeps its direction" for command in ("calibrate", "evaluate")}
REFUSALS |= {f"evaluate  {flag}": "do not apply" for flag in ("dataset", "split")}
REFUSALS |= {f"{command} bins": "makes 2 classes" for command in ("calibrate", "evaluate", "monitor")}
REFUSALS |= {"evaluate  encoding": "not valid UTF-16", "audit model": "absent", "evaluate  data_dir": "no effect"}
REFUSALS |= {"select rows": "or else --rows", "select labels": "Leave out --labels", "select input_column": "'absent'"}
REFUSALS |= {"select data_dir": "unreadable", "require_better": "--baseline", "explain": "File exists"}
REFUSALS |= dict.fromkeys(("audited", "draw"), "for the log of `serve`")
REFUSALS["depth"] = "--depth cuts"
NOT_IN_COMPARE = {*OF_THE_RANKER, "cross_fit", "mirror", "teacher", "time_budget"}


def without(flags, names):
    return {name: value for name, value in flags.items() if name not in names}


# For each command: a plain call, and for each flag its value, with any other flags that it needs.
CALLS = {
    "train": (TINY, TRAINING),
    "compare": (
        f"{TINY} --seeds 0 --losses cbamr --fpr 0.4",
        without(TRAINING, NOT_IN_COMPARE)
        | {"losses": "fh", "seeds": "1", "folds": "2", "sweep": "sigma=0.1", "tune": "sigma=0.1", "fpr": "0.5"}
        | {"split": "validation"},
    ),
    "calibrate": (
        "run --dataset rows.csv --output_dir out --allow_uncertified",
        HELD_OUT
        | {"fpr": "0.5", "fnr": "0.5", "cuts": "2", "certify_each": "class", "rate_per": "row", "grading": "chained"}
        | {"confidence": "0.6", "empirical": "", "score_columns": "score"}
        | {"decide_per": ("subject", "--subject_column who --dataset other.csv")},
    ),
    "calibrate ": (
        "scores.csv --output_dir out --fpr 0.001",
        {"allow_uncertified": ""},
    ),
    "evaluate": (
        "run --dataset rows.csv --output_dir out --num_resamples 3",
        HELD_OUT
        | {
            "require_better": "",
            "baseline": "run",
            "fpr": "0.5",
            "score_columns": "score",
            "num_resamples": "4",
            "thumbnails": "",
        },
    ),
    "evaluate ": (
        "scores.csv --output_dir out --num_resamples 3",
        HELD_OUT
        | {"baseline": "scores.csv", "fpr": "0.5", "score_columns": "second", "thumbnails": "", "rows_are_new": ""}
        | {
            "split": "test",
            "data_dir": "elsewhere",
            "skip_unreadable": ("", "--label_column gaps"),
            "encoding": "utf-16",
            "labels": "2 1 0",
        },
    ),
    "predict": (
        "run rows.csv",
        RUNNING
        | {"text": "fine", "input_column": "twin", "output": "out/p.csv", "format": "jsonl"}
        | {"subject_column": "who", "explain": "rows.csv"}
        | {
            "overwrite": ("", "--output taken/splits.csv"),
            "data_dir": "elsewhere",
            "encoding": ("cp1252", "latin.csv"),
        },
    ),
    "monitor": (
        "run --dataset rows.csv --output_dir out",
        RUNNING
        | {"dataset": "a/0", "output_dir": "moved", "input_column": "absent", "label_column": "second"}
        | {"audited": "rows.csv", "draw": "3"}
        | without(DATA, ("dataset", "input_column", "labels", "group_columns", "reverse", "split_seed"))
        | {"skip_unreadable": ("", "--dataset scores.csv --label_column gaps")},
    ),
    "audit": (
        "--dataset rows.csv --model base --output_dir out",
        without(DATA, ("group_columns", "reverse"))
        | OUTPUT
        | {"model": "absent/", "image_size": "40", "device": "abacus", "overwrite": ("", "--output_dir audited")},
    ),
    "plan": (
        "--class_shares 7 2 1",
        {"class_shares": "1 1", "fpr": "0.1", "fnr": "0.1", "rows": "500", "confidence": "0.9", "labels": "a b c"}
        | {"cuts": "2", "certify_each": "class"},
    ),
    "select": (
        "run --dataset other.csv --output_dir out --fpr 0.6 --max_labels 20",
        without(RUNNING, ["batch_size"])
        | {"dataset": "b", "output_dir": "moved", "fpr": "0.7", "max_labels": "22", "cuts": "2", "confidence": "0.6"}
        | {"rows": "8", "score_columns": "score", "split_seed": "1", "group_columns": "site", "labels": "2 1 0"}
        | {"subject_column": "who", "input_column": "absent", "data_dir": "elsewhere"},
    ),
    "export": ("run --output_dir out", {}),  # test_onnx.py shows the effects of its own; calibrate gets the rest
    "push": ("run owner/name", {}),  # test_push.py shows the effects of --private and --metric
    "register-metric": ("", {}),
    "serve": ("run", {}),  # test_server.py shows the effects of its own
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        quick_reports(patch)
        for name, seed in (("a", 0), ("b", 1), ("elsewhere/a", 2)):
            write_blocks(name, (14, 14, 14), seed)
        for path in Path("elsewhere/a").glob("*/*"):
            path.rename(path.with_name(path.name.replace("2_", "0_", 1)))
        first, twin = (sorted(Path(name).glob("*/*")) for name in "ab")
        rows = pd.DataFrame({"image": first, "label": [path.parent.name for path in first], "who": [*range(21)] * 2})
        rows = rows.assign(second=[0, 1, 2] * 14, site=["x", "y"] * 21, twin=[str(path)[:-4] for path in twin])
        rows.to_csv("rows.csv", index=False)
        rows.assign(note="é").to_csv("latin.csv", index=False, encoding="cp1252")
        rows.assign(image=twin).to_csv("other.csv", index=False)
        pd.concat([rows, rows[:1].assign(image="absent.png")]).to_csv("broken.csv", index=False)
        rows.assign(score=[*range(21)] * 2, gaps=[0, 1, 999] * 14).to_csv("scores.csv", index=False)
        pd.DataFrame({"id": first, "corrected": rows["second"]}).to_csv("corrections.csv", index=False)
        Path("more.yaml").write_text("learning_rate: 0.1\n")
        save_base_model("timm", "base")
        outcome("train", TINY.replace("out ", "run "))
        shutil.copytree("run", "recordless", ignore=shutil.ignore_patterns("_seen_rows.npz", "splits.csv"))
    return folder


def outcome(command, flags):
    """What a call leaves and prints, and its messages. The record of the command itself does not count."""
    shutil.rmtree("out", ignore_errors=True), shutil.rmtree("moved", ignore_errors=True)
    shutil.copytree("run", "taken", dirs_exist_ok=True) if os.path.isdir("run") else None
    Path("audited").mkdir(exist_ok=True), Path("audited/audit.csv").write_text("id,corrected\nx,1\n")
    if command.strip() == "evaluate":
        Path("taken/ranker.json").unlink()
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        try:
            main([command.strip(), *shlex.split(flags)])
        except SystemExit:
            return None, err.getvalue()
    left = {}
    for path in Path("out").rglob("*.*"):
        if path.suffix in (".safetensors", ".csv", ".html"):
            left[path.name] = re.sub(rb"[\d :-]+UTC", b"", path.read_bytes())
        elif path.suffix == ".scores":
            left[len(left)] = path.read_bytes()
        elif path.name == "selection.json":
            left[path.name] = path.read_text()
        elif path.name == "monitor.json":
            left[path.name] = json.loads(path.read_text()) | {"history": None}
        elif path.name in ("results.json", "comparison.json"):
            left[path.name] = {k: v for k, v in json.loads(path.read_text()).items() if not re.match("run|train_", k)}
    return (left, out.getvalue() if command in ("predict", "plan") else ""), " ".join(str(one.message) for one in said)


@pytest.mark.parametrize("command", [name for name, (_, flags) in CALLS.items() if flags])
def test_each_flag_has_an_effect_or_a_message(command, home, monkeypatch):
    monkeypatch.chdir(home)
    quick_reports(monkeypatch)
    monkeypatch.setattr("hf_cbamr.ranker.evidence.write_report", lambda p, *_, **o: p.write_text(str(o["thumbnails"])))
    monkeypatch.setattr("hf_cbamr.research.comparing.output.Figure.savefig", lambda *_, **__: None)
    call, flags = CALLS[command]
    plain, threads, dropped = {}, torch.get_num_threads(), []
    for flag, value in flags.items():
        value, context = value if isinstance(value, tuple) else (value, "")
        if context not in plain:
            plain[context] = outcome(command, f"{call} {context}")[0]
            assert context or plain[""] == outcome(command, call)[0], "a difference must mean an effect"
        result, said = outcome(command, f"{call} {context} --{flag} {value}")
        if result is None and not re.search(REFUSALS.get(f"{command} {flag}") or REFUSALS.get(flag, "$^"), said):
            dropped.append(f"{flag}: {said[-300:]}")  # an error is no effect, unless it is the one that is meant
        elif result is not None and result == plain[context] and not re.search(rf"{flag}\b.* no effect", said):
            dropped.append(flag)
    torch.set_num_threads(threads)
    assert not dropped, "\n".join(dropped)


@pytest.mark.parametrize("command", NAMES)
def test_every_flag_is_listed(command, monkeypatch):
    def hand_over(parser, *_, **__):
        raise LookupError({flag[2:] for action in parser._actions for flag in action.option_strings[:1]})

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", hand_over)
    with pytest.raises(LookupError) as found:
        getattr(commands, command.replace("-", "_"))([])
    inherited = {prefix + field.name for field in dataclasses.fields(TrainingArguments) for prefix in ("", "no_")}
    inherited |= {"channels_last", "no_channels_last"}  # which change only the speed
    elsewhere = {"train": inherited, "compare": inherited, "push": ["private", "public", "metric"]}
    elsewhere["export"] = [*DATA, *OUTPUT, "format", "quantize", "revision", "rows_are_new", "max_recall_loss"]
    elsewhere["select"] = ["bins", "encoding", "rows_are_new", "skip_unreadable", "batch_size"]  # see test_select.py
    elsewhere["select"] += ["fnr", "certify_each"]  # see test_select_promises.py
    elsewhere["serve"] = [*RUNNING, "host", "port", "token", "log", "max_megabytes"]
    listed = {flag for name, (_, flags) in CALLS.items() if name.strip() == command for flag in flags}
    exempt = {"", "help-all", *elsewhere.get(command, [])}
    assert found.value.args[0] - listed - exempt == set()


@pytest.mark.parametrize("flag", CBAMR)
def test_a_setting_of_another_loss_is_named(flag, home, monkeypatch):
    monkeypatch.chdir(home)
    quick_reports(monkeypatch)
    assert re.search(
        f"{flag} (will|would) have no effect", outcome("train", f"{TINY} --loss ce --{flag} {CBAMR[flag]}")[1]
    )
