"""Take a small model of each family through a whole run, and check that it scores the same at every stage.

    python benchmarks/model_families.py [FAMILY ...] [--no_onnx]

Each model starts from random weights. It trains, ends on its best checkpoint, resumes from that checkpoint, and is
exported as a ranker, which is then run by `Ranker`, by `pipeline` and as ONNX. The table shows the largest difference
in scores at each stage. The exit status is 1 if a family fails.
"""

import argparse
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import timm
import tokenizers
import torch
import transformers
from PIL import Image

from hf_cbamr import CBAMRConfig, CBAMRTrainer, Ranker, workflows

LABELS = ["none", "mild", "severe"]
CUTS = len(LABELS) - 1
WORDS = ["awful", "bad", "fine", "good", "great", "film", "the", "was"]
SPECIAL_TOKENS = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
STAGES = ("best", "resumed", "ranker", "pipeline", "onnx")
TOLERANCE = 1e-4  # of the largest score

Parts = tuple[torch.nn.Module, Any]


def from_timm(architecture: str, size: int | None = 64, **options: Any) -> Parts:
    """With a `size` of None, the model keeps its own."""
    overlay = {"input_size": (3, size, size)} if size else None
    return timm.create_model(architecture, num_classes=CUTS, pretrained_cfg_overlay=overlay, **options), None


def image_model(model_type: str, processor: Callable[[], Any], **options: Any) -> Parts:
    config = transformers.AutoConfig.for_model(model_type, num_labels=CUTS, **options)
    return transformers.AutoModelForImageClassification.from_config(config), processor()


def text_model(model_type: str, template: str, *, pads: bool = True, **options: Any) -> Parts:
    """Decoders come without a padding token."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ends = [(token, vocabulary[token]) for token in ("<s>", "</s>")]
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=ends)
    special = {name: token for name, token in SPECIAL_TOKENS.items() if pads or name != "pad_token"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=64, **special)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = transformers.AutoConfig.for_model(model_type, num_labels=CUTS, vocab_size=len(tokenizer), **ids, **options)
    return transformers.AutoModelForSequenceClassification.from_config(config), tokenizer


NARROW = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
ENCODER = NARROW | {"intermediate_size": 32}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8, "pads": False}
ONE_BLOCK_EACH = (1, 1, 1, 1)
WIDTHS = (8, 16, 32, 64)
SWIN = {"embed_dim": 8, "depths": (2, 1, 1, 1), "num_heads": (1, 1, 2, 2)}
BOTH_ENDS = "<s> $A </s>"
CROPPING = partial(transformers.ConvNextImageProcessor, size={"shortest_edge": 64})

FAMILIES: dict[str, Callable[[], Parts]] = {
    "timm/rexnet": partial(from_timm, "rexnet_100", depth_mult=0.4),
    "timm/resnet": partial(from_timm, "test_resnet"),
    "timm/resnet-grey": partial(from_timm, "test_resnet", in_chans=1),
    "timm/resnetv2": partial(from_timm, "resnetv2_18", width_factor=0.25),
    "timm/efficientnet": partial(from_timm, "test_efficientnet"),
    "timm/mobilenetv3": partial(from_timm, "tf_mobilenetv3_small_minimal_100"),
    "timm/mobilenetv4": partial(from_timm, "mobilenetv4_conv_small_035"),
    "timm/convnext": partial(from_timm, "test_convnext", 50),
    "timm/regnet": partial(from_timm, "regnety_002"),
    "timm/densenet": partial(from_timm, "densenet121", growth_rate=8, block_config=ONE_BLOCK_EACH),
    "timm/nfnet": partial(from_timm, "test_nfnet"),
    "timm/byobnet": partial(from_timm, "test_byobnet"),
    "timm/ghostnet": partial(from_timm, "ghostnet_050"),
    "timm/dla": partial(from_timm, "dla46_c"),
    "timm/vit": partial(from_timm, "vit_tiny_patch16_224", None, embed_dim=24, depth=1),
    "timm/deit-distilled": partial(from_timm, "deit_tiny_distilled_patch16_224", None, embed_dim=24, depth=1),
    "timm/eva": partial(from_timm, "eva02_tiny_patch14_224", None, img_size=60, embed_dim=24, depth=1),
    "timm/swin": partial(from_timm, "swin_tiny_patch4_window7_224", None, **SWIN),
    "timm/resmlp": partial(from_timm, "resmlp_12_224", None, img_size=32),
    "timm/pvt": partial(from_timm, "pvt_v2_b0", depths=ONE_BLOCK_EACH, embed_dims=WIDTHS, num_heads=(1, 1, 2, 2)),
    "timm/levit": partial(from_timm, "levit_128s", None, img_size=64, depth=(1, 1, 1)),
    "timm/mobilevit": partial(from_timm, "mobilevit_xxs"),
    "vit": partial(image_model, "vit", transformers.ViTImageProcessor, **ENCODER),
    "swin": partial(image_model, "swin", transformers.ViTImageProcessor, **SWIN),
    "dinov2": partial(image_model, "dinov2", transformers.BitImageProcessor, **NARROW),
    "convnext": partial(image_model, "convnext", CROPPING, depths=ONE_BLOCK_EACH, hidden_sizes=WIDTHS),
    "resnet": partial(image_model, "resnet", CROPPING, depths=ONE_BLOCK_EACH, hidden_sizes=WIDTHS, embedding_size=8),
    "bert": partial(text_model, "bert", BOTH_ENDS, **ENCODER),
    "roberta": partial(text_model, "roberta", BOTH_ENDS, **ENCODER),
    "distilbert": partial(text_model, "distilbert", BOTH_ENDS, hidden_dim=32, **NARROW),
    "modernbert": partial(text_model, "modernbert", BOTH_ENDS, cls_token_id=2, sep_token_id=3, **ENCODER),
    "gpt2": partial(text_model, "gpt2", "$A", pads=False, **NARROW),
    "llama": partial(text_model, "llama", "<s> $A", **DECODER),
    "t5": partial(text_model, "t5", "$A </s>", d_model=16, d_kv=8, d_ff=32, num_layers=1, decoder_start_token_id=0),
    "bart": partial(text_model, "bart", BOTH_ENDS, d_model=16, encoder_layers=1, decoder_layers=1, init_std=0.2),
}


def make_rows(modality: str, count: int, seed: int) -> datasets.Dataset:
    """Pictures whose redness, or texts whose first word, follows the class."""
    rng = np.random.default_rng(seed)
    labels = [row % len(LABELS) for row in range(count)]
    inputs: list[Any] = []
    for label in labels:
        if modality == "text":
            inputs.append(" ".join([WORDS[2 * label], *rng.choice(WORDS, rng.integers(4, 12))]))
        else:
            blocks = rng.normal([60 + 60 * label, 120, 120], 50, (5, 6, 3)).clip(0, 255).astype(np.uint8)
            inputs.append(Image.fromarray(blocks).resize((48, 40)))
    rows = datasets.Dataset.from_dict({modality: inputs, "label": labels})
    return rows.cast_column("label", datasets.ClassLabel(names=LABELS))


def make_trainer(family: str, folder: Path) -> tuple[CBAMRTrainer, list[np.ndarray]]:
    """A trainer of two epochs whose first is its best, and the list that gets the scores of each evaluation."""
    transformers.set_seed(0)
    model, processor = FAMILIES[family]()
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 0.9  # so that a few steps give statistics that fit the data
    evaluations: list[np.ndarray] = []

    def record(prediction: transformers.EvalPrediction) -> dict[str, float]:
        evaluations.append(prediction.cut_scores)
        return {"steps": trainer.state.global_step}

    args = CBAMRConfig(
        output_dir=str(folder),
        num_train_epochs=2,
        per_device_train_batch_size=6,
        learning_rate=2e-3,
        target_fpr=0.5,
        cache_size=16,
        metric_for_best_model="steps",
        greater_is_better=False,
        disable_tqdm=True,
        report_to="none",
    )
    modality = "text" if isinstance(processor, transformers.PreTrainedTokenizerBase) else "image"
    train = make_rows(modality, 12, seed=0)
    validation = make_rows(modality, 6, seed=1)
    trainer = CBAMRTrainer(model, args, None, train, validation, processor, compute_metrics=record)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, evaluations


def pipeline_scores(folder: Path, modality: str, inputs: list[Any]) -> np.ndarray:
    classify = transformers.pipeline(f"{modality}-classification", str(folder))
    scores = []
    for entries in classify(inputs, top_k=CUTS):
        by_name = {entry["label"]: entry["score"] for entry in entries}
        scores.append([by_name[f"above {label}"] for label in LABELS[:-1]])
    return np.array(scores)


def check_family(family: str, folder: Path, *, onnx: bool = True) -> dict[str, float]:
    """The difference in scores at each stage. Raises AssertionError if one is more than rounding."""
    trainer, evaluations = make_trainer(family, folder / "run")
    trainer.train()
    best, last = evaluations
    allowed = TOLERANCE * np.abs(best).max()
    assert np.abs(best - last).max() > 10 * allowed, "the second epoch has changed nothing"
    assert np.ptp(best, axis=0).max() > 10 * allowed, "all inputs score alike"
    trainer.evaluate()
    differences = {"best": evaluations[-1] - best}

    resumed, resumed_evaluations = make_trainer(family, folder / "resumed")
    resumed.train(resume_from_checkpoint=trainer.state.best_model_checkpoint)
    [resumed_last] = resumed_evaluations
    differences["resumed"] = resumed_last - last

    modality = "text" if "text" in trainer.train_dataset.column_names else "image"
    trainer.to_ranker(make_rows(modality, 24, seed=2), confidence=0.8).save_pretrained(folder / "ranker")
    inputs = list(make_rows(modality, 6, seed=1)[modality])
    differences["ranker"] = Ranker.from_pretrained(folder / "ranker").score(inputs) - best
    differences["pipeline"] = pipeline_scores(folder / "ranker", modality, inputs) - best
    if onnx:
        exported = workflows.export(folder / "ranker", output_dir=folder / "onnx").ranker
        differences["onnx"] = exported.score(inputs) - best

    gaps = {stage: float(np.abs(difference).max()) for stage, difference in differences.items()}
    assert max(gaps.values()) <= allowed, f"the scores differ by more than {allowed:.1e}: {gaps}"
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help=f"Some of {', '.join(FAMILIES)} (default: all).")
    parser.add_argument("--no_onnx", action="store_true", help="Leave out the slowest stage.")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"| Family | {' | '.join(STAGES)} |\n|---{'|---' * len(STAGES)}|")
    failed = []
    for family in args.families or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                gaps = check_family(family, Path(folder), onnx=not args.no_onnx)
            except Exception:
                print(f"| {family} | FAILED |", flush=True)
                traceback.print_exc(limit=-6)
                failed.append(family)
                continue
        print(f"| {family} | {' | '.join(f'{gap:.0e}' for gap in gaps.values())} |", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
