"""What the sweep's BERT and plain loss cannot show: a timm model with batch normalisation, and the default loss."""

import numpy as np
import pytest
import timm
import torch
from datasets import Dataset
from support.stock import COMMON, HELD_OUT, STOCK_DEFAULTS, TOKENIZER, TRAIN, assert_within, bert, outcome_of
from timm.utils import ModelEmaV3
from torch.nn import functional
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_cbamr import CBAMRConfig, CBAMRTrainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def image_rows(count, num_classes=3):
    images = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return [{"x": image, "labels": index % num_classes} for index, image in enumerate(images)]


def resnet(num_outputs):
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=num_outputs, pretrained_cfg_overlay={"input_size": (3, 32, 32)})


def fields_for(folder, **fields):
    return STOCK_DEFAULTS | COMMON | {"output_dir": str(folder), "max_steps": 2} | fields


def cross_entropy(outputs, labels, num_items_in_batch=None):
    return functional.cross_entropy(outputs, labels)


class Averaging(TrainerCallback):
    def on_train_begin(self, args, state, control, model=None, **_):
        self.ema = ModelEmaV3(model, decay=0.5)

    def on_step_end(self, args, state, control, model=None, **_):
        self.ema.update(model)


@pytest.mark.parametrize("arguments", [TrainingArguments, CBAMRConfig])
def test_a_timm_model_and_its_moving_average_end_as_with_a_stock_trainer(arguments, tmp_path):
    def run(trainer_class, arguments):
        fields = fields_for(tmp_path / trainer_class.__name__, label_names=["labels"], save_steps=2)
        args = arguments(**fields | {"save_strategy": "steps"})
        averaging = Averaging()
        trainer = trainer_class(
            resnet(3), args, None, image_rows(16), compute_loss_func=cross_entropy, callbacks=[averaging]
        )
        outcome = outcome_of(trainer)
        del outcome["weights"]  # which as lists would be compared one number at a time
        return [outcome, trainer.model.state_dict(), averaging.ema.module.state_dict()]

    assert_within(run(Trainer, TrainingArguments), run(CBAMRTrainer, arguments), tolerance=1e-4)


def test_later_changes_to_plain_arguments_count(tmp_path):
    args = TrainingArguments(**fields_for(tmp_path))
    trainer = CBAMRTrainer(bert(2), args, None, TRAIN, HELD_OUT, TOKENIZER)
    args.max_steps = 3
    trainer.args.learning_rate = 0.5
    assert trainer.train().global_step == 3
    assert trainer.optimizer.defaults["lr"] == 0.5
    args.per_device_eval_batch_size = 12
    assert len(trainer.get_eval_dataloader()) == 1


def mixing(rows):
    images = torch.stack([row["x"] for row in rows])
    labels = torch.tensor([float(row["labels"]) for row in rows])
    return {"x": 0.7 * images + 0.3 * images.roll(1, 0), "labels": 0.7 * labels + 0.3 * labels.roll(1, 0)}


def test_the_fractions_of_binary_mixup_reach_the_loss(tmp_path):
    def binary(outputs, labels, num_items_in_batch=None):
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels)

    rows = image_rows(16, num_classes=2)
    fields = fields_for(tmp_path, label_names=["labels"])
    stock = Trainer(resnet(1), TrainingArguments(**fields), mixing, rows, compute_loss_func=binary).train()
    users = CBAMRTrainer(resnet(1), CBAMRConfig(**fields), mixing, rows, compute_loss_func=binary).train()
    own = CBAMRTrainer(resnet(1), CBAMRConfig(loss="fh", **fields), mixing, rows).train()
    assert [users.training_loss, own.training_loss] == pytest.approx([stock.training_loss] * 2, abs=1e-5)
    with pytest.raises(ValueError, match="fractions"):
        CBAMRTrainer(resnet(2), CBAMRConfig(**fields), mixing, image_rows(16)).train()


def test_a_stream_drops_its_last_single_row(tmp_path):
    stream = Dataset.from_list(image_rows(9)).with_format("torch").to_iterable_dataset().with_format("torch")
    trainer = CBAMRTrainer(resnet(2), CBAMRConfig(**fields_for(tmp_path)), None, stream, labels=["a", "b", "c"])
    assert trainer.train().global_step == 2


def summing(trainer_class):
    class Summing(trainer_class):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return functional.cross_entropy(model(**inputs).logits, labels, reduction="sum") / num_items_in_batch

    return Summing


class Delegating(CBAMRTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs)


@pytest.mark.parametrize("trainer_class", [CBAMRTrainer, summing(CBAMRTrainer), Delegating])
def test_accumulation_takes_the_mean_on_a_model_that_accepts_the_number_of_items(trainer_class, tmp_path):
    def weights_of(trainer_class, args):
        model = bert()
        del model.accepts_loss_kwargs
        return outcome_of(trainer_class(model, args, None, TRAIN, None, TOKENIZER))["weights"]

    fields = fields_for(tmp_path, max_steps=1, max_grad_norm=0, gradient_accumulation_steps=2)
    stock = weights_of(summing(Trainer), TrainingArguments(**fields))
    assert_within(stock, weights_of(trainer_class, CBAMRConfig(loss="ce", **fields)))


def test_the_predictions_for_compute_metrics_do_not_depend_on_the_labels(tmp_path):
    seen = []

    def metrics(prediction):
        seen.append(prediction.predictions)
        return {}

    model = bert(2)
    model.classifier.bias.data += 9  # so that thresholds fitted to the labels would guess far better
    args = CBAMRConfig(**fields_for(tmp_path))
    trainer = CBAMRTrainer(model, args, None, TRAIN, HELD_OUT, TOKENIZER, compute_metrics=metrics)
    scores = trainer.predict(HELD_OUT).predictions
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits
    trainer.evaluate()
    np.testing.assert_allclose(seen[0], seen[1], atol=1e-5)
    assert scores.shape == (12, 2) and (scores > 0).all()
    assert (seen[0].argmax(1) == 2).all()


@pytest.mark.parametrize("new_rate", [0.03, 0.123])  # the first is in every log, the second only in new ones
def test_a_run_that_resumes_at_another_rate_chooses_its_best_by_that(new_rate, tmp_path):
    def train(rate, steps, resume):
        fields = COMMON | {"max_steps": steps, "save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
        args = CBAMRConfig(str(tmp_path), target_fpr=rate, **fields)
        trainer = CBAMRTrainer(bert(2), args, None, TRAIN, HELD_OUT, TOKENIZER)
        trainer.train(resume)
        return trainer.state

    old_best = train(0.95, 1, resume=False).best_metric
    state = train(new_rate, 3, resume=True)
    key = f"eval_tpr@{new_rate}"
    recalls = {entry["step"]: entry[key] for entry in state.log_history if key in entry}
    assert state.best_metric == max(recalls.values()) < old_best
    assert state.best_model_checkpoint.endswith(f"checkpoint-{max(recalls, key=recalls.get)}")
