"""Change attributes for the length of one call into `Trainer`, which reads its settings from them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(holder: Any, **values: Any) -> Iterator[None]:
    """An attribute that `holder` did not have of its own is taken away again."""
    own = vars(holder)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
