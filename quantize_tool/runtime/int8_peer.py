"""A float file quantized by onnxruntime's own tools: the alternative that ours is compared with."""

import copy
import logging
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from numpy.typing import NDArray

from quantize_tool.formats.layers import KERNEL_DOMAIN, STANDARD_DOMAIN
from quantize_tool.runtime.float_twin import float_twin
from quantize_tool.runtime.reader import layer_nodes, load_onnx
from quantize_tool.runtime.session import PROVIDERS, look_for_data_in, session_options
from quantize_tool.support.errors import QuantizeError, first_line
from quantize_tool.support.files import scratch_folder

#: Static with unsigned or with signed activations, or dynamic.
Form = Literal["unsigned", "signed", "dynamic"]
FORMS: tuple[Form, ...] = get_args(Form)
Feeds = Iterable[Mapping[str, NDArray[Any]]]


#: What is left to quantize where rounding every step, masks and norms too, ruins a network.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
#: The error, as a share of an output's deviation, above which a gentler form is tried.
_FAIR_ERROR = 0.5


def write_int8(source: Path, target: Path, feeds: Feeds, form: Form | None = None) -> Form:
    """Write `source` with 8-bit weights per channel, and return the form used.

    `source` is a float file, or a portable file of ours, whose float twin is then quantized.
    By default the form is onnxruntime's advice: static for a network with convolutions, calibrated
    on `feeds`, and dynamic for any other. Gentler ones are tried while the file does not run or
    is far from the float one, and the nearest is kept. Raises QuantizeError if none runs.
    """
    feeds = [dict(feed) for feed in feeds]
    found: list[tuple[float, Form, Path]] = []
    failures: list[Exception] = []
    with scratch_folder() as folder, _quiet():
        try:
            model = simplified(source, folder / "simple.onnx")
            expected = _run(model.SerializeToString(), feeds[0])
            for number, (each, operators) in enumerate(_attempts(model, form)):
                draft = folder / f"{number}.onnx"
                try:
                    _quantize(copy.deepcopy(model), draft, feeds, each, operators)
                    found.append((_error(_run(draft, feeds[0]), expected), each, draft))
                except Exception as error:  # its errors share no base class
                    failures.append(error)
                if found and found[-1][0] <= _FAIR_ERROR:
                    break
        except Exception as error:
            failures.append(error)
        if not found:
            cause = first_line(failures[0])
            raise QuantizeError(
                f"onnxruntime cannot quantize {source.name} to int8 ({cause})."
            ) from failures[0]
        _, form, draft = min(found)
        shutil.move(draft, target)
    return form


def _attempts(model: onnx.ModelProto, form: Form | None) -> list[tuple[Form, Sequence[str]]]:
    """Each form with the operators to quantize. With none, all that the tools know."""
    if form:
        return [(form, ())]
    if any(node.op_type in ("Conv", "ConvTranspose") for node in model.graph.node):
        return [("unsigned", ()), ("unsigned", _LAYERS), ("dynamic", ())]
    return [("dynamic", ()), ("dynamic", _LAYERS)]


def _run(model: Path | bytes, feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    options = session_options(threads=None, kernels=False)
    options.log_severity_level = 4
    outputs = onnxruntime.InferenceSession(model, options, PROVIDERS).run(None, feed)
    return [y for y in outputs if isinstance(y, np.ndarray) and y.dtype.kind == "f"]


def _error(found: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """That of the worst output. One whose size depends on the values cannot be compared."""
    errors = [0.0]
    for y, wanted in zip(found, expected, strict=True):
        is_finite = np.isfinite(wanted)
        if y.shape == wanted.shape and is_finite.sum() > 1 and (spread := wanted[is_finite].std()):
            error = np.sqrt(np.square(y[is_finite] - wanted[is_finite], dtype=float).mean())
            errors.append(float(error / spread) if np.isfinite(error) else math.inf)
    return max(errors)


def simplified(source: Path, path: Path) -> onnx.ModelProto:
    """Constants folded and BatchNorm fused, as onnxruntime's own preprocessing does it."""
    options = session_options(threads=1, kernels=False)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    model = load_onnx(source)
    if layer_nodes(model):
        float_twin(model)
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # Folds whole weights.
    look_for_data_in(options, source.parent)
    onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    model = onnx.load(path, load_external_data=False)
    # Tensors that no step changed are still beside the source.
    onnx.load_external_data_for_model(model, str(source.parent))
    # The quantizers transpose weights, and then trip over the shapes recorded for them.
    del model.graph.value_info[:]
    # It declares every domain that the process knows, ours with a version that no file can have.
    for opset in list(model.opset_import):
        if opset.domain in (KERNEL_DOMAIN, STANDARD_DOMAIN):
            model.opset_import.remove(opset)
    _end_names_in_letters(model)
    return model


def _end_names_in_letters(model: onnx.ModelProto) -> None:
    """The tools copy a shared bias under its name and a number, which may be another's name."""
    names = {tensor.name for tensor in model.graph.initializer}
    names -= {value.name for value in (*model.graph.input, *model.graph.output)}
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            node.input[:] = [f"{name}_c" if name in names else name for name in node.input]
            graphs += [each.g for each in node.attribute if each.HasField("g")]
    for tensor in model.graph.initializer:
        tensor.name += "_c" * (tensor.name in names)


def _unquantizable(model: onnx.ModelProto) -> list[str]:
    """The nodes whose bias has another shape than the scales that the tools give their weight."""
    ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    names = []
    for number, node in enumerate(model.graph.node):
        node.name = f"node_{number}_"
        is_grouped = any(each.name == "group" and each.i > 1 for each in node.attribute)
        if (node.op_type == "ConvTranspose" and is_grouped) or (
            node.op_type == "LayerNormalization" and ranks.get(node.input[1], 1) > 1
        ):
            names.append(node.name)
    return names


def sums_overflow() -> bool:
    """Without VNNI, x86 adds two products in 16 bits, and onnxruntime advises 7-bit weights."""
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 20]>
        sums (uint8[4, 4] x) => (float[4, 1] y) <int8[4, 1] w = {127, 127, 127, 127}>
        { whole = MatMulInteger(x, w) y = Cast<to=1>(whole) }"""
    )
    (sums,) = _run(model.SerializeToString(), {"x": np.full((4, 4), 255, np.uint8)})
    return bool((sums != 4 * 255 * 127).any())


def _quantize(
    model: onnx.ModelProto, target: Path, feeds: Feeds, form: Form, operators: Sequence[str]
) -> None:
    from onnxruntime import quantization

    options = {
        "per_channel": True,
        "reduce_range": sums_overflow(),
        "op_types_to_quantize": list(operators),
        "nodes_to_exclude": _unquantizable(model),
    }
    if form == "dynamic":
        quantization.quantize_dynamic(model, target, **options)
        return

    class Reader:
        rest = iter(feeds)

        def get_next(self) -> Mapping[str, NDArray[Any]] | None:
            return next(self.rest, None)

    types = quantization.QuantType
    activations = types.QUInt8 if form == "unsigned" else types.QInt8
    quantization.quantize_static(model, target, Reader(), activation_type=activations, **options)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the root logger, through which the tools give advice."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
