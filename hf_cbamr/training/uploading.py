"""A `Trainer` that uploads an export, and never its folder."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, Trainer, TrainingArguments

from ..artifacts.push import check_before_training
from ..artifacts.staging import RANKER_FILE
from ..ranker.exported import Exported
from ..ranker.publishing import push_folder
from .overriding import overriding


def repo_id_of(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


class UploadingTrainer(Trainer):
    _EXPORT_MARKER = RANKER_FILE

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Fail now if a push would be refused. The repository is created by the first one."""
        if self.args.hub_revision or self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ValueError(
                "Only the model is uploaded, to the main branch: checkpoints hold local paths and embeddings of "
                "training rows. Leave out hub_revision and hub_strategy."
            )
        self.push_in_progress = None
        if self.is_world_process_zero():
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = check_before_training(
                repo_id_of(self.args), token or self.args.hub_token, private=private, marker=self._EXPORT_MARKER
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> str | None:
        """Upload the model as an export without thresholds, and no file of `output_dir`. Returns the repository's URL.

        A new repository is private, unless `private` or `hub_private_repo` is False. The upload always blocks.
        """
        if revision or self.args.hub_revision:
            raise ValueError("An export is pushed to the main branch. Leave out the revision.")
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if not self.is_world_process_zero():
            return None
        private = self.args.hub_private_repo if private is None else private
        token = token or self.args.hub_token
        with tempfile.TemporaryDirectory() as folder:
            self._export().save_pretrained(folder)
            return push_folder(
                folder, repo_id_of(self.args), token=token, private=private, commit_message=commit_message
            )

    def create_model_card(self, *others: Any, **options: Any) -> None:
        """As `Trainer`'s, which reads the base model's name from a config that only transformers' models have."""
        has_config = isinstance(getattr(self.model, "config", None), PreTrainedConfig)
        base_name = getattr(self.model, "pretrained_cfg", {}).get("hf_hub_id") or ""
        with nullcontext() if has_config else overriding(self.model, config=PreTrainedConfig(name_or_path=base_name)):
            super().create_model_card(*others, **options)

    def _export(self) -> Exported:
        """A copy of the model as it would be published."""
        raise NotImplementedError
