"""What a ranker and a verifier share: a scorer with thresholds, which loads, saves and uploads as one export."""

import os
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

from ..artifacts.download import locate_export
from ..artifacts.push import check_credentials, push_folder
from .scorer import Scorer


class Exported(ABC):
    _MARKER: ClassVar[str]
    scorer: Scorer

    @property
    def model(self) -> Any:
        """The transformers model, where the scorer has one."""
        return getattr(self.scorer, "model", None)

    @model.setter
    def model(self, model: Any) -> None:
        vars(self.scorer)["model"] = model

    @property
    def processor(self) -> Any:
        return getattr(self.scorer, "processor", None)

    @processor.setter
    def processor(self, processor: Any) -> None:
        vars(self.scorer)["processor"] = processor

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        device: Any = None,
    ) -> Self:
        """Load an export from a folder or a Hub id. The device defaults to the accelerator, if there is one."""
        return cls._load(locate_export(name_or_path, cls._MARKER, revision=revision, token=token), device)

    @classmethod
    @abstractmethod
    def _load(cls, folder: Path, device: Any) -> Self: ...

    @abstractmethod
    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None: ...

    def push_to_hub(self, repo_id: str, *, token: str | None = None, private: bool | None = None) -> str:
        """Upload what `save_pretrained` writes as one commit, and return the repository's URL."""
        check_credentials(repo_id, token, private=private)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return push_folder(folder, repo_id, token=token, private=private)
