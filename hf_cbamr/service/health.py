"""Find out whether the model would answer a request now, by giving it a made-up input."""

from .costs import Weighed
from .lanes import TURN, Lane
from .refusals import RefusedError
from .request_bodies import Inputs


async def find_model_fault(lane: Lane, trial_input: object | None) -> str | None:
    """A lane that is busy and did well in its last round needs no trial, so health checks cannot crowd it."""
    if trial_input is None or (lane.is_busy and not lane.has_failed):
        return None
    trial = Weighed(Inputs([trial_input], ["trial"], None, is_list=False), [TURN])
    try:
        await lane.answer(trial, is_trial=True)
    except RefusedError as refusal:
        return str(refusal)
    return None
