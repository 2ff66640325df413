"""The model card, drawn from ranker.json and results.json alone."""

import re
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..metrics.summary import tpr_key
from ..report import tables
from ..report.guarantee import ASSUMPTIONS, percent
from .metadata import Metadata
from .push import LOCAL_SNIPPET
from .staging import CARD_FILE, RESULTS_FILE, write_json

_MARKUP = re.compile(r"([\\`*_\[\]|~$])")


def write_card_and_results(folder: Path, metadata: Metadata, results: tables.Results) -> None:
    (folder / CARD_FILE).write_text(str(build_card(metadata, results)), encoding="utf-8")
    write_json(folder / RESULTS_FILE, results)


def model_name(results: tables.Results) -> str:
    run = results.get("run")
    return f"{run['base_model'].split('/')[-1]} ranker for {run['dataset']}" if run else "Ranker"


def build_card(metadata: Metadata, results: tables.Results) -> ModelCard:
    run, task = results.get("run"), f"{metadata.modality}-classification"
    name = model_name(results)
    has_hub_parent = run and run["pretrained"] and run["base_model"].count("/") == 1
    card_data = ModelCardData(
        model_name=name,
        library_name="transformers",
        pipeline_tag=task,
        base_model=run["base_model"] if run and has_hub_parent else None,
        tags=["hf-cbamr", "ordinal-classification", "low-fpr"],
        eval_results=_eval_results(results, task) or None,
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["plain"] = _as_plain_text
    body = environment.get_template("card.md.jinja").render(
        name=name,
        task=task,
        ranker=metadata,
        run=run,
        recalibrated_on=results.get("recalibrated_on"),
        load=LOCAL_SNIPPET,
        guarantee=tables.headline(results),
        assumptions=ASSUMPTIONS if metadata.calibration and metadata.calibration.confidence else (),
        tables=tables.summary_tables(results),
        group_tables=tables.all_group_tables(results),
    )
    return ModelCard(f"---\n{card_data.to_yaml()}\n---\n\n{body}\n")


def _eval_results(results: tables.Results, task: str) -> list[EvalResult]:
    if "run" not in results:
        return []
    dataset = results["run"]["dataset"]
    dataset_id = re.sub(
        r"[^\w./-]", "-", dataset.partition(":")[0], flags=re.ASCII
    )  # a folder's name may be no valid id
    metrics = [("tpr_at_fpr", f"TPR at FPR {percent(fpr)}", f"test_{tpr_key(fpr)}") for fpr in results["fprs"]]
    return [
        EvalResult(task, dataset_id, dataset, kind, round(results[key], 4), dataset_split="test", metric_name=name)
        for kind, name, key in [*metrics, ("roc_auc", "AUC, mean over pairs of classes", "test_auc")]
        if results[key] is not None
    ]


def _as_plain_text(text: Any) -> str:
    """Users' words on one line, with nothing left that Markdown, HTML or a table would act on."""
    escaped = _MARKUP.sub(r"\\\1", " ".join(str(text).split()))
    return re.sub(r"<(?=[A-Za-z/!?])", "&lt;", re.sub(r"&(?=#?\w+;)", "&amp;", escaped))
