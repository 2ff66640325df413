"""What researchers do with a stock Trainer or a timm loop, done with our own losses and with timm's models."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import optuna
import peft
import pytest
import timm
import torch
import transformers
from datasets import ClassLabel, Dataset, Features
from datasets import Image as ImageFeature
from PIL import Image
from safetensors.torch import load_file
from support.stock import HELD_OUT, TOKENIZER, TRAIN, bert
from support.tiny import LABELS, timm_model, tiny_model
from support.training import config, state_of
from torch import nn
from torch.nn import functional
from torchvision import transforms
from torchvision.transforms import v2

from hf_cbamr import CBAMRConfig, CBAMRCriterion, CBAMRLoss, CBAMRTrainer, FrankHallLoss, Ranker
from hf_cbamr.losses import build_loss
from hf_cbamr.models.plain import load_saved, wrap_timm
from hf_cbamr.training.config import budget_for
from hf_cbamr.training.timm_transforms import data_config_of_transform

pytestmark = pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")


def pictures(count=12, seed=0):
    rng = np.random.default_rng(seed)
    labels = [index % 3 for index in range(count)]
    images = [Image.fromarray(rng.integers(60 * label, 130 + 60 * label, (40, 48, 3), np.uint8)) for label in labels]
    features = Features({"image": ImageFeature(), "label": ClassLabel(names=LABELS)})
    return Dataset.from_dict({"image": images, "label": labels}, features)


def vectors(count=16):
    labels = np.arange(count) % 3
    return Dataset.from_dict(
        {"input": np.random.default_rng(0).normal(labels[:, None], 1, (count, 4)), "label": labels}
    )


def mlp(outputs=2, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, outputs))


def changed(args, how, **changes):
    if how == "replace":
        return dataclasses.replace(args, **changes)
    if how == "json":
        return CBAMRConfig(**json.loads(args.to_json_string()) | changes)
    for name, value in changes.items():
        setattr(args, name, value)
    return args


@pytest.mark.parametrize("how", ["replace", "json", "assignment"])
@pytest.mark.parametrize(
    "changes",
    [
        {"target_fpr": 0.3},
        {"metric_for_best_model": "loss"},
        {"save_strategy": "no"},
        {"save_steps": 7},
        {"eval_strategy": "steps", "logging_steps": 3},
        {"eval_steps": 2, "save_steps": 3},
        {"dataloader_num_workers": 2},
    ],
    ids=str,
)
def test_a_changed_config_equals_one_that_was_made_so(changes, how, tmp_path):
    settled = []
    for args in (changed(CBAMRConfig(str(tmp_path)), how, **changes), CBAMRConfig(str(tmp_path), **changes)):
        settled.append(CBAMRTrainer(mlp(), args, None, vectors(), vectors()).args.to_dict() | {"hub_token": None})
    assert settled[0] == settled[1]


def test_a_copied_config_still_needs_no_evaluation_set(tmp_path):
    args = dataclasses.replace(config(tmp_path), max_steps=1)
    assert CBAMRTrainer(mlp(), args, None, vectors()).train().global_step == 1
    assert CBAMRTrainer(mlp(), args, None, vectors(), vectors()).args.load_best_model_at_end


def test_a_rate_that_was_assigned_is_the_users_own_and_may_not_rise(tmp_path):
    args = CBAMRConfig(tmp_path)
    assert budget_for(pickle.loads(pickle.dumps(args)), LABELS, 0.95).if_short == "raise fpr"
    args.target_fpr = 0.01
    assert budget_for(args, LABELS, 0.95).if_short == "refuse"


def test_settings_may_change_until_training_starts(tmp_path):
    trainer = CBAMRTrainer(mlp(), config(tmp_path, max_steps=2), None, vectors(), vectors())
    trainer.args.target_fpr = 0.4
    trainer.train()
    assert trainer.loss_modules["objective"].fpr == 0.4
    assert trainer.state.best_metric == trainer.evaluate()["eval_tpr@0.4"]


def test_each_trial_of_a_search_trains_with_its_own_settings(tmp_path):
    args = config(tmp_path, max_steps=1, save_strategy="no")
    trainer = CBAMRTrainer(None, args, None, vectors(), {"a": vectors()}, model_init=lambda: mlp())
    used = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, *_, **__):
            used.append((args.sigma, trainer.loss_modules["objective"].sigma))

    trainer.add_callback(Watch)
    grid = {"sigma": [0.1, 0.2]}
    trainer.hyperparameter_search(
        lambda trial: {"sigma": trial.suggest_categorical("sigma", grid["sigma"])},
        n_trials=2,
        sampler=optuna.samplers.GridSampler(grid),
    )
    assert sorted(used) == [(0.1, 0.1), (0.2, 0.2)]


def test_the_first_of_several_sets_chooses_the_checkpoint_and_stops_early(tmp_path):
    sets = {"north": vectors(9), "south": vectors(30)}
    stopping = transformers.EarlyStoppingCallback(1, 2.0)
    trainer = CBAMRTrainer(mlp(), config(tmp_path, num_train_epochs=9), None, vectors(), sets, callbacks=[stopping])
    trainer.train()
    metrics = trainer.evaluate()
    assert trainer.state.epoch == 2
    assert trainer.state.best_metric == metrics["eval_north_tpr@0.2"] != metrics["eval_south_tpr@0.2"]


def test_plain_training_arguments_keep_their_defaults(tmp_path):
    args = transformers.TrainingArguments(tmp_path, max_steps=2, learning_rate=0.1, use_cpu=True)
    trainer = CBAMRTrainer(mlp(), args, None, vectors(), vectors())
    trainer.train()
    assert trainer.args.learning_rate == 0.1 and trainer.args.eval_strategy == "no"
    assert trainer.loss_modules["objective"].cache.pushed.sum() > 0


@pytest.mark.parametrize("options", [{"pointwise_weight": 0.0}, {}, {"loss": "fh_auc"}, {"loss": "eban"}], ids=str)
@pytest.mark.filterwarnings("ignore:cache_size will have no effect")
def test_single_rows_with_accumulation_equal_one_batch(options, tmp_path):
    states = []
    for size in (8, 1):
        batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer = CBAMRTrainer(mlp(), config(tmp_path, save_strategy="no", **batches, **options), None, vectors())
        states.append([trainer.train().training_loss, state_of(trainer)])
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)


def test_both_passes_over_a_single_row_drop_the_same_units(tmp_path):
    model = mlp(dropout=0.5)
    args = config(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1)
    trainer = CBAMRTrainer(model, args, None, vectors())
    outputs = []
    model.register_forward_hook(lambda model, inputs, output: outputs.append(output.detach()))
    trainer.train()
    torch.testing.assert_close(outputs[:4], outputs[4:8])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cbamr", "fh_auc", "eban"])
def test_a_loop_over_single_rows_learns(name):
    torch.manual_seed(0)
    head = nn.Linear(4, 2)
    loss = build_loss(name, num_classes=3, embedding_dim=4, cache_size=8)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.02)
    for label in torch.randint(3, (300, 1)):
        row = torch.randn(1, 4) + functional.pad(label[None] - 1.0, (0, 3))
        optimizer.zero_grad()
        loss(head(row), label, *((row, head) if name == "cbamr" else ())).backward()
        optimizer.step()
    assert (functional.normalize(head.weight)[:, 0] > 0.8).all()


def test_a_run_without_a_single_pair_does_not_pass_for_trained(tmp_path):
    args = config(tmp_path, pointwise_weight=0.0, train_sampling_strategy="sequential")
    with pytest.raises(ValueError, match="nothing was learnt"):
        CBAMRTrainer(mlp(), args, None, vectors(24).sort("label")).train()


def with_lora(route):
    lora = peft.LoraConfig(r=2, target_modules=r".*layer.*conv\d", modules_to_save=["fc"])
    model = timm_model(norm_layer="batchnorm")
    if route == "named":
        model = peft.get_peft_model(model, lora, adapter_name="mine")
    elif route == "add_adapter":
        model = wrap_timm(model, "ab", 32)[0]
        model.add_adapter(lora)
    else:
        model = peft.get_peft_model(model, lora)
    next(weight for name, weight in model.named_parameters() if name.endswith("bn1.bias")).requires_grad_()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("route", ["get_peft_model", "named", "add_adapter"])
def test_lora_checkpoints_hold_batch_statistics_and_thawed_weights(route, tmp_path):
    def trainer_for(**options):
        args = config(tmp_path, max_steps=2, save_steps=1, metric_for_best_model="earliness")
        return CBAMRTrainer(with_lora(route), args, None, pictures(), pictures(6), **options)

    states = []

    def earliness(prediction):
        states.append(state_of(trainer))
        return {"earliness": -len(states)}

    trainer = trainer_for(compute_metrics=earliness)
    trainer.train()
    torch.testing.assert_close(state_of(trainer), states[0], atol=0, rtol=0)
    trainer = trainer_for(compute_metrics=earliness)
    trainer.train(tmp_path / "checkpoint-1")
    torch.testing.assert_close(states[2], states[1], atol=0, rtol=0)
    if route == "get_peft_model":
        opened = peft.PeftModel.from_pretrained(timm_model(norm_layer="batchnorm"), tmp_path / "checkpoint-1")
        torch.testing.assert_close(opened.state_dict(), trainer.model.state_dict())


@pytest.mark.slow
def test_lora_on_the_head_itself_trains(tmp_path):
    model = peft.get_peft_model(timm_model(), peft.LoraConfig(r=2, target_modules=["fc"]))
    trainer = CBAMRTrainer(model, config(tmp_path, max_steps=2, save_strategy="no"), None, pictures())
    before = trainer.predict(pictures()).predictions
    trainer.train()
    after = trainer.predict(pictures()).predictions
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_allclose(trainer.to_ranker().score(pictures()), after, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bare timm", "timm", "vit"])
def test_a_saved_model_and_a_checkpoint_open_and_score_the_same(kind, tmp_path):
    model = timm_model() if kind == "bare timm" else tiny_model(kind, tmp_path)[0]
    trainer = CBAMRTrainer(model, config(tmp_path / "run", max_steps=1), None, pictures())
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    for folder in (tmp_path / "saved", tmp_path / "run/checkpoint-1"):
        opened, processor = load_saved(folder)
        assert opened.config.id2label == {0: "above none", 1: "above mild"}
        scores = Ranker(opened, processor, labels=LABELS).score(pictures())
        np.testing.assert_allclose(scores, trainer.predict(pictures()).predictions, atol=1e-4)
    if kind == "bare timm":
        assert timm.create_model(f"local-dir:{tmp_path / 'saved'}", pretrained=True).num_classes == 2
        assert transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "saved").config.num_labels == 2


def test_a_head_of_ones_own_is_restored_from_the_best_checkpoint(tmp_path):
    model, processor = tiny_model("vit", tmp_path)
    model.classifier = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 2))
    states = []

    def earliness(prediction):
        states.append(state_of(trainer))
        return {"earliness": -len(states)}

    args = config(tmp_path / "run", max_steps=2, save_steps=1, metric_for_best_model="earliness")
    trainer = CBAMRTrainer(model, args, None, pictures(), pictures(6), processor, compute_metrics=earliness)
    trainer.train()
    torch.testing.assert_close(state_of(trainer), states[0], atol=0, rtol=0)


@pytest.mark.slow
def test_a_timm_model_gets_a_card_its_inputs_and_smoothed_labels(tmp_path):
    fields = {"include_for_metrics": ["inputs"], "include_num_input_tokens_seen": "all", "label_smoothing_factor": 0.1}
    args = config(tmp_path, max_steps=1, activation_checkpointing=True, **fields)
    model = timm_model()
    trainer = CBAMRTrainer(model, args, None, pictures(), pictures(6), compute_metrics=lambda p: {"n": p.inputs.size})
    trainer.train()
    assert trainer.evaluate()["eval_n"] == 6 * 3 * 32 * 32 and trainer.state.num_input_tokens_seen == 8 * 3 * 32 * 32
    trainer.create_model_card()
    assert "Tpr@0.2" in (tmp_path / "README.md").read_text() and not hasattr(model, "config")
    assert model.grad_checkpointing and pickle.loads(pickle.dumps(model)).num_classes == 2


TRANSFORMS = {
    "timm": timm.data.create_transform((3, 32, 32), crop_pct=0.9, interpolation="bicubic", mean=(0.1, 0.2, 0.3)),
    "timm with a border": timm.data.create_transform((3, 32, 32), crop_pct=1.0, crop_mode="border"),
    "squashing": transforms.Compose([transforms.Resize((24, 32)), transforms.ToTensor()]),
    "v2": v2.Compose(
        [
            *(v2.Resize(36), v2.CenterCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)),
            v2.Normalize([0.5] * 3, [0.2] * 3),
        ]
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_tells_the_ranker_how_to_prepare_images(name, tmp_path):
    rows = [(TRANSFORMS[name](row["image"]), row["label"]) for row in pictures()]
    trainer = CBAMRTrainer(timm_model(), config(tmp_path), None, rows, None, TRANSFORMS[name])
    np.testing.assert_allclose(trainer.to_ranker().score(pictures()), trainer.predict(rows).predictions, atol=1e-4)


def test_a_data_config_serves_too_and_a_random_transform_is_refused(tmp_path):
    data_config = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (1.0, 1.0, 1.0), "crop_pct": 0.8}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(data_config))
    rows = [(transform(row["image"]), row["label"]) for row in pictures()]
    trainer = CBAMRTrainer(timm_model(), config(tmp_path), None, rows, None, data_config)
    np.testing.assert_allclose(trainer.to_ranker().score(pictures()), trainer.predict(rows).predictions, atol=1e-4)
    with pytest.raises(ValueError, match="that you evaluate with"):
        data_config_of_transform(timm.data.create_transform(32, is_training=True))


def pixels_of(rows):
    return torch.stack([TRANSFORMS["timm"](row["image"]) for row in rows])


def labels_of(rows):
    return torch.tensor([row["label"] for row in rows])


def mixing(rows):
    mixed = timm.data.Mixup(num_classes=3)(pixels_of(rows), labels_of(rows))
    return dict(zip(("pixel_values", "labels"), mixed, strict=True))


@pytest.mark.parametrize(
    "collator",
    [
        lambda rows: {"pixel_values": pixels_of(rows), "labels": labels_of(rows), "ids": ["a"] * len(rows)},
        lambda rows: (pixels_of(rows), labels_of(rows)),
        mixing,
    ],
    ids=["dict", "tuple", "mixup"],
)
def test_a_collator_of_ones_own_gets_decoded_images(collator, tmp_path):
    trainer = CBAMRTrainer(timm_model(), config(tmp_path, max_steps=1), collator, pictures(), pictures())
    assert trainer.train().training_loss > 0 and 0 <= trainer.evaluate()["eval_auc"] <= 1


def test_a_subclass_gets_its_weights_and_keeps_our_metrics(tmp_path):
    class Weighted(CBAMRTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            weights = inputs.pop("size")
            labels = inputs.pop("labels")
            outputs = model(**inputs, output_hidden_states=True)
            loss = (functional.cross_entropy(outputs.logits, labels, reduction="none") * weights).mean()
            return (loss, outputs) if return_outputs else loss

    args = CBAMRConfig(tmp_path, loss="ce", max_steps=1, remove_unused_columns=False)
    trainer = Weighted(bert(), args, None, TRAIN, HELD_OUT, TOKENIZER)
    trainer.train()
    assert 0 <= trainer.evaluate()["eval_auc"] <= 1


@pytest.mark.parametrize("outputs", [2, 3])
def test_a_loss_function_of_ones_own_trains_a_timm_model_that_exports(outputs, tmp_path):
    def loss(logits, labels, num_items_in_batch=None):
        return functional.cross_entropy(logits, labels) if outputs == 3 else FrankHallLoss(3)(logits, labels)

    trainer = CBAMRTrainer(timm_model(outputs), config(tmp_path, max_steps=1), None, pictures(), compute_loss_func=loss)
    trainer.train()
    assert trainer.to_ranker().score(pictures()).shape == (12, 2) and "eval_auc" in trainer.evaluate(pictures())


@pytest.mark.parametrize("fields", [{}, {"eval_do_concat_batches": False}, {"batch_eval_metrics": True}], ids=str)
def test_a_users_functions_see_classes_and_leave_our_metrics_alone(fields, tmp_path):
    widths = set()

    def metrics(prediction, compute_result=None):
        widths.add(np.shape(prediction.predictions[0])[-1])
        return {}

    def likeliest(logits, labels):
        widths.add(logits.shape[1])
        return logits.topk(3).indices

    expected = CBAMRTrainer(mlp(), config(tmp_path), None, None, vectors()).evaluate()["eval_auc"]
    for preprocess in (None, likeliest):
        functions = {"compute_metrics": metrics, "preprocess_logits_for_metrics": preprocess}
        trainer = CBAMRTrainer(mlp(), config(tmp_path, **fields), None, None, vectors(), **functions)
        assert trainer.evaluate()["eval_auc"] == expected and widths == {3}


def headed(kind):
    """A model, and the layer that gives its output."""
    if kind == "backbone and head":
        backbone = timm_model(0)
        model = nn.Sequential(backbone, nn.Linear(backbone.num_features, 2))
        return model, model[1]
    if kind == "head first":
        head = nn.Linear(5, 2)
        model = nn.Module()
        model.parts = nn.ModuleList([head, timm_model(5)])
        model.forward = lambda images: head(model.parts[1](images))
        return model, head
    model = timm_model()
    if kind == "dropout":
        model.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(model.num_features, 2))
        return model, model.fc[1]
    if kind == "convolution":
        model.global_pool = nn.AdaptiveAvgPool2d(1)
        model.fc = nn.Conv2d(model.num_features, 2, 1)
        return nn.Sequential(model, nn.Flatten()), model.fc
    if kind == "lora":
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["conv2"], modules_to_save=["fc"]))
        return wrapped, model.fc.modules_to_save["default"]
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["fc"], init_lora_weights=False))
    return wrapped, model.fc


@pytest.mark.parametrize("kind", ["backbone and head", "head first", "dropout", "convolution", "lora", "lora on it"])
def test_the_criterion_finds_the_head(kind):
    model, head = headed(kind)
    criterion = CBAMRCriterion(model, 3, sigma=0.1)
    seen = []
    with head.register_forward_pre_hook(lambda head, inputs: seen.append(inputs[0])):
        output = model(torch.randn(12, 3, 32, 32))
    labels = torch.arange(12) % 3
    found = criterion(output, labels)

    [embeddings] = seen
    width = embeddings.shape[1]
    equal_head = nn.Linear(width, 2)
    basis = torch.eye(width).view(width, *embeddings.shape[1:])
    equal_head.weight.data = (head(basis) - head(0 * basis)).flatten(1).T.detach()
    plain = CBAMRLoss(3, width, sigma=0.1, rank_by="score", pointwise_weight=4.0)
    torch.testing.assert_close(found, plain(output, labels, embeddings.flatten(1), equal_head))


def test_the_criterion_follows_several_passes_and_validates_a_copy():
    model = mlp()
    criterion = CBAMRCriterion(model, 3, cache_size=2)
    average = copy.deepcopy(model)
    first, second = torch.randn(2, 6, 4)
    labels = torch.arange(6) % 3
    outputs = [model(first), model(second)]
    criterion(outputs[1], labels)
    mixed = 0.7 * criterion(outputs[0], labels.flip(0)) + 0.3 * criterion(outputs[0], labels)
    mixed.backward()
    torch.testing.assert_close(criterion.loss.cache.embeddings[:2], model[:-1](first)[labels == 0])
    twin = mlp()
    fresh = CBAMRCriterion(twin, 3)
    with torch.no_grad():
        validated = criterion(average(first), labels)
    torch.testing.assert_close(validated, fresh(twin(first), labels).detach())


@pytest.mark.parametrize("name", ["cbamr", "fh", "fh_auc", "nnrank", "eban"])
def test_soft_labels_equal_rows_that_are_repeated_by_their_shares(name):
    torch.manual_seed(0)
    head = nn.Linear(4, 2)
    embeddings = torch.randn(5, 4)
    pairs = torch.tensor([[0, 0], [0, 1], [1, 2], [2, 0], [2, 2]])

    def loss_of(rows, labels):
        loss = build_loss(name, num_classes=3, embedding_dim=4, sigma=1e4, pointwise_weight=1.0)
        return loss(head(rows), labels, *((rows, head) if name == "cbamr" else ()))

    soft = loss_of(embeddings, functional.one_hot(pairs).float().mean(1))
    repeated = loss_of(embeddings.repeat_interleave(2, 0), pairs.flatten())
    if name == "nnrank":  # a squared error also counts the targets' own variance
        repeated = repeated - 0.25 * 4 / 10
    torch.testing.assert_close(soft, repeated)


def test_an_average_that_replaces_the_model_is_exported_and_knows_the_training_rows(tmp_path):
    model = timm_model()
    average = copy.deepcopy(model)
    trainer = CBAMRTrainer(model, config(tmp_path, max_steps=1, save_strategy="no"), None, pictures())
    untrained = trainer.predict(pictures()).predictions
    trainer.train()
    trainer.model = average
    ranker = trainer.to_ranker()
    np.testing.assert_allclose(ranker.score(pictures()), untrained, atol=1e-4)
    assert len(ranker.model.seen_rows) == 12


@pytest.mark.slow
def test_a_compiled_model_stays_compiled_and_saves_plain_weights(tmp_path):
    graphs = []
    model = torch.compile(mlp(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    trainer = CBAMRTrainer(model, config(tmp_path, max_steps=1), None, vectors())
    trainer.train()
    assert graphs and load_file(tmp_path / "checkpoint-1/model.safetensors").keys() == mlp().state_dict().keys()


def test_tuples_of_arrays_train_and_need_no_label_to_predict(tmp_path):
    rows = [(np.float32(row["input"]), row["label"]) for row in vectors()]
    trainer = CBAMRTrainer(mlp(), config(tmp_path, max_steps=1), None, rows)
    trainer.train()
    unlabelled = torch.utils.data.TensorDataset(torch.tensor(vectors()["input"]))
    np.testing.assert_array_equal(trainer.predict(unlabelled).predictions, trainer.predict(rows).predictions)


def test_a_wrapper_that_takes_any_keyword_gets_the_tokens(tmp_path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = bert(2)

        def forward(self, **inputs):
            return self.inner(**inputs)

    found = [
        CBAMRTrainer(model, config(tmp_path), None, TRAIN, None, TOKENIZER).predict(HELD_OUT).predictions
        for model in (Wrapper(), bert(2))
    ]
    np.testing.assert_array_equal(*found)
