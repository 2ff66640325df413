"""Turn an exported ONNX file's arithmetic into int8, but for the layers that this would harm."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibraterBase, QuantType, quantize_dynamic, quantize_static

from ..artifacts.staging import read_json, write_json
from .light_preprocessing import ImageSteps, TextSteps
from .onnx_scorer import ONNX_FILE, STEPS_FILE, TOKENIZER_FILE, WEIGHTS_FILE, OnnxScorer
from .onnx_sessions import open_session, session_options
from .scorer import score_all

logger = logging.getLogger(__name__)

# Weights of 7 bits cannot overflow on CPUs without VNNI, so that every CPU gives the same sums.
_WEIGHTS: dict[str, Any] = {"per_channel": True, "reduce_range": True}
_AROUND_CONVOLUTIONS = ["Conv", "Add", "Mul", "Relu", "Clip", "Sigmoid", "MaxPool"]
# The shares of the layers to leave in float, the most sensitive first, until the scores move by no more than this
# share of their spread.
_SHARES_IN_FLOAT = (0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
_MOST_ERROR = 0.06
_EXAMPLES_TO_RANK_LAYERS = 8


def quantize(folder: Path, examples: Sequence[Any]) -> None:
    """Quantise the export in `folder`. The `examples` show the sensitive layers, and fix convolutions' ranges."""
    if (folder / WEIGHTS_FILE).exists():
        raise ValueError("A model of over 1.5 GiB cannot be quantised. Leave out --quantize, or train a smaller one.")
    path = folder / ONNX_FILE
    model = onnx.load(path)
    settings = read_json(folder / STEPS_FILE)
    del model.graph.value_info[:]  # the quantiser infers the shapes again, and stops if its own differ
    exact = score_all(OnnxScorer(folder), examples, progress=False)
    steps = TextSteps(settings, folder / TOKENIZER_FILE) if settings["modality"] == "text" else ImageSteps(settings)
    batches = [steps.batch([steps.prepare(example)]) for example in examples]
    counts = Counter(node.op_type for node in model.graph.node)
    # Convolutions are fast in int8 only with fixed ranges. Matrix products measure theirs on each input as it comes.
    is_static = counts["Conv"] > counts["MatMul"]
    if not is_static:  # A batch would share its ranges, and a score would then depend on the other inputs.
        write_json(folder / STEPS_FILE, settings | {"one_at_a_time": True})
    layers = _by_sensitivity(model, batches[:_EXAMPLES_TO_RANK_LAYERS], is_static)
    for share in _SHARES_IN_FLOAT:
        in_float = layers[: round(share * len(layers))]
        _write_quantized(model, path, batches if is_static else None, in_float)
        error = (score_all(OnnxScorer(folder), examples, progress=False) - exact).std(axis=0).mean()
        if error <= _MOST_ERROR * exact.std(axis=0).mean():
            break
    logger.info(
        "Quantised %d of %d operations; the others are too sensitive.", len(layers) - len(in_float), len(layers)
    )


def _write_quantized(model: onnx.ModelProto, path: Path, batches: list[Any] | None, in_float: list[str]) -> None:
    onnx.save(model, path)
    logging.disable(logging.WARNING)  # the quantiser gives advice through the root logger
    try:
        if batches is None:
            quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], nodes_to_exclude=in_float, **_WEIGHTS)
        else:
            remaining = iter(batches)
            excluded = [*_from_the_head_on(model), *in_float]
            reader = SimpleNamespace(get_next=lambda: next(remaining, None))
            which = {"op_types_to_quantize": _AROUND_CONVOLUTIONS, "nodes_to_exclude": excluded}
            # The quantiser takes no options for its session, which would use all of the machine's cores.
            with mock.patch.object(CalibraterBase, "create_inference_session", _open_calibration_session):
                quantize_static(path, path, reader, activation_type=QuantType.QUInt8, **which, **_WEIGHTS)
    finally:
        logging.disable(logging.NOTSET)


def _open_calibration_session(calibrater: Any) -> None:
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    calibrater.infer_session = onnxruntime.InferenceSession(
        calibrater.augmented_model_path, options, calibrater.execution_providers
    )


def _by_sensitivity(model: onnx.ModelProto, batches: list[Any], is_static: bool) -> list[str]:
    """The nodes that can be quantised, those first whose tensors have a range far beyond a typical channel's spread."""
    weights = {one.name for one in model.graph.initializer}
    head = set(_from_the_head_on(model))
    if is_static:
        nodes = [node for node in model.graph.node if node.op_type in _AROUND_CONVOLUTIONS and node.name not in head]
    else:
        nodes = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    given = {*weights, *batches[0], ""}
    tensors = {node.name: sorted({*node.input, *(node.output if is_static else ())} - given) for node in nodes}
    names = sorted(set().union(*tensors.values()))
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(probe.SerializeToString())
    ranges: dict[str, Any] = {}
    variances: dict[str, Any] = {}
    for batch in batches:
        for name, values in zip(names, session.run(names, batch), strict=True):
            channels = np.moveaxis(np.atleast_2d(values), 1 if is_static else -1, 0).astype(np.float32)
            ranges[name] = max(ranges.get(name, 0), np.ptp(channels))
            variances[name] = variances.get(name, 0) + np.square(channels).reshape(len(channels), -1).mean(axis=1)
    noise = {name: ranges[name] ** 2 / (np.median(variances[name]) + 1e-12) for name in names}
    return sorted(tensors, key=lambda node: -max((noise[name] for name in tensors[node]), default=0))


def _from_the_head_on(model: onnx.ModelProto) -> list[str]:
    """The nodes after the last convolutions. In int8, they would leave only 256 different scores."""
    feeding_a_convolution: set[str] = set()
    later = []
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or feeding_a_convolution.intersection(node.output):
            feeding_a_convolution.update(node.input)
        else:
            later.append(node.name)
    return later
