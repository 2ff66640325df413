"""Find out whether the model would answer a request now, by giving it a made-up input."""

import io
from typing import Any

from PIL import Image

from ..scorers.scorer import Scorer
from .costs import Weighed
from .lanes import TURN, Lane
from .refusals import RefusedError
from .request_bodies import Inputs


def trial_request(scorer: Scorer) -> Weighed | None:
    """None for a scorer of the user's own that does not take the made-up input."""
    item = _made_up_input(scorer)
    try:
        scorer.prepare(item)
    except ValueError:
        return None
    return Weighed(Inputs([item], ["trial"], None, is_list=False), [TURN])


async def find_model_fault(lane: Lane, trial: Weighed | None) -> str | None:
    """A lane that is busy and did well in its last round needs no trial, so health checks cannot crowd it."""
    if trial is None or (lane.is_busy and not lane.has_failed):
        return None
    try:
        await lane.answer(trial, is_trial=True)
    except RefusedError as refusal:
        return str(refusal)
    return None


def _made_up_input(scorer: Scorer) -> Any:
    if scorer.modality == "image":
        file = io.BytesIO()
        Image.linear_gradient("L").save(file, "PNG")
        return file.getvalue()
    if scorer.modality == "text":
        return ("A text.", "Its pair.") if getattr(scorer, "takes_pairs", False) else "A text."
    num_columns = len(getattr(scorer, "columns", ["score"]))
    return [1 / num_columns] * num_columns  # which may also be probabilities
