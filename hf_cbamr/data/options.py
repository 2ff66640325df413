"""The data flags of a command, as one value."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import DatasetDict


@dataclass(frozen=True)
class DataOptions:
    """What `--dataset` names, and how to read it. `load_data` describes the options."""

    dataset: Any = None
    data_dir: str | None = None
    labels: list[str] | None = None
    bins: list[float] | None = None
    label_column: str | None = None
    input_column: str | None = None
    subject_column: str | None = None
    group_columns: list[str] | None = None
    reverse: bool = False
    skip_unreadable: bool = False
    split_seed: int = 42

    @classmethod
    def take(cls, dataset: Any, options: dict[str, Any]) -> "DataOptions":
        """Move the data's options out of `options`."""
        return cls(dataset, **{field.name: options.pop(field.name) for field in fields(cls) if field.name in options})

    @property
    def name(self) -> str:
        return str(self.dataset) if isinstance(self.dataset, str) or hasattr(self.dataset, "__fspath__") else "data"

    def load(self, **overrides: Any) -> "DatasetDict":
        from .sources import load_splits

        if self.dataset is None:
            raise ValueError("Name the data with --dataset: a benchmark such as elpv, a folder, a table or a Hub id.")
        # A ranker's labels already run in its direction.
        options: dict[str, Any] = vars(self) | overrides | ({"reverse": False} if overrides.get("labels") else {})
        return load_splits(options.pop("dataset"), seed=options.pop("split_seed"), **options)
