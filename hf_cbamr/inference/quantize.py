"""Turn an exported ONNX file's arithmetic into int8."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

from ..artifacts.staging import read_json, write_json
from .light_preprocessing import ImageSteps
from .onnx_scorer import ONNX_FILE, STEPS_FILE

# Weights of 7 bits cannot overflow on CPUs without VNNI, so that every CPU gives the same sums.
_WEIGHTS: dict[str, Any] = {"per_channel": True, "reduce_range": True}
_AROUND_CONVOLUTIONS = ["Conv", "Add", "Mul", "Relu", "Clip", "Sigmoid", "MaxPool"]


def needs_examples(folder: Path) -> bool:
    """Convolutions are fast in int8 only if the ranges of their inputs are fixed beforehand."""
    kinds = Counter(node.op_type for node in onnx.load(folder / ONNX_FILE).graph.node)
    return kinds["Conv"] > kinds["MatMul"]


def quantize(folder: Path, examples: Sequence[Any]) -> None:
    """With `examples`, the ranges are theirs. Without, they are measured on each input as it comes."""
    model, settings = onnx.load(path := folder / ONNX_FILE), read_json(folder / STEPS_FILE)
    del model.graph.value_info[:]  # the quantiser infers the shapes again, and stops if its own differ
    onnx.save(model, path)
    logging.disable(logging.WARNING)  # it gives advice through the root logger
    try:
        if examples:
            steps = ImageSteps(settings)
            batches = (steps.batch([steps.prepare(example)]) for example in examples)
            reader, head = SimpleNamespace(get_next=lambda: next(batches, None)), _from_the_head_on(model)
            which = {"op_types_to_quantize": _AROUND_CONVOLUTIONS, "nodes_to_exclude": head}
            quantize_static(path, path, reader, activation_type=QuantType.QUInt8, **which, **_WEIGHTS)
        else:
            quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], **_WEIGHTS)
            # A batch would share its ranges, and a score would then depend on the other inputs.
            write_json(folder / STEPS_FILE, settings | {"one_at_a_time": True})
    finally:
        logging.disable(logging.NOTSET)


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
