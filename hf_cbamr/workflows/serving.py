"""Answer requests over HTTP. docs/serving.md describes them."""

import ipaddress
import logging
import os
import warnings
from pathlib import Path
from typing import Any

from ..evidence.guarantee import state_guarantee
from ..inference.exported import in_service
from ..inference.ranker import Ranker, open_ranker
from ..inference.scorer import BATCH_SIZE
from ..service.log import Log
from ..signatures import PathLike, workflow

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 600


@workflow()
def serve(
    ranker: Ranker | PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    log: PathLike | None = None,
    max_megabytes: float = 10,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
) -> None:
    """Serve a ranker at POST /predict, with GET /health and GET /metrics, until it is told to stop.

    Args:
        ranker: A ranker's folder or Hub id.
        host: The address to listen on. Any but this machine's loopback needs a token.
        port: The port to listen on.
        token: What clients must send as `Authorization: Bearer TOKEN` (default: $HF_CBAMR_TOKEN).
        log: A .jsonl or .csv file to append each id, its scores and its action to, for `monitor`.
        max_megabytes: The largest request.
        revision: A branch, tag or commit of a ranker on the Hub.
        device: Such as cpu or cuda:1 (default: the accelerator, if there is one).
        batch_size: The most inputs that the model sees at once.
    """
    try:
        from aiohttp import web

        from ..service.server import Server
    except ImportError:
        raise ValueError(
            "The server needs `pip install aiohttp prometheus-client`, which is the extra `serve`."
        ) from None
    if not (token := token or os.environ.get("HF_CBAMR_TOKEN")) and not _is_loopback(host):
        raise ValueError(
            f"Other machines could reach {host!r}, so it needs a token. Set HF_CBAMR_TOKEN, or pass --token."
        )
    if batch_size < 1 or not max_megabytes > 0 or not 0 <= port < 2**16:
        raise ValueError("--batch_size and --max_megabytes must be positive, and --port at most 65535.")
    loaded = open_ranker(ranker, revision=revision, device=device)
    guarantee = state_guarantee(loaded.calibration, loaded.manifest.reverse)
    if in_service(loaded) is None:
        raise ValueError(f"The ranker can decide nothing. {guarantee}")
    server = Server(loaded, Log(Path(log), loaded) if log else None, token, batch_size, int(max_megabytes * 1e6))
    logger.info("%s", guarantee)
    with warnings.catch_warnings(action="ignore"):  # each answer says what is wrong with its own input
        options: dict[str, Any] = {"access_log": None, "shutdown_timeout": _SECONDS_TO_FINISH, "backlog": 1024}
        web.run_app(server.app, host=host, port=port, print=logger.info, **options)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
