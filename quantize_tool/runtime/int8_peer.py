"""A float file quantized by onnxruntime's own tools: the alternative that ours is compared with."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

import onnx
import onnxruntime
from numpy.typing import NDArray

from quantize_tool.formats.layers import KERNEL_DOMAIN, STANDARD_DOMAIN
from quantize_tool.runtime.float_twin import float_twin
from quantize_tool.runtime.reader import layer_nodes, load_onnx
from quantize_tool.runtime.session import PROVIDERS, look_for_data_in, session_options
from quantize_tool.support.errors import QuantizeError, first_line

#: Static with unsigned or with signed activations, or dynamic.
Form = Literal["unsigned", "signed", "dynamic"]
FORMS: tuple[Form, ...] = get_args(Form)
Feeds = Iterable[Mapping[str, NDArray[Any]]]


def write_int8(source: Path, target: Path, feeds: Feeds, form: Form | None = None) -> Form:
    """Write `source` with 8-bit weights per channel, and return the form used.

    `source` is a float file, or a portable file of ours, whose float twin is then quantized.
    By default the form is onnxruntime's advice: static for a network with convolutions, calibrated
    on `feeds`, and dynamic for any other. Raises QuantizeError if its tools refuse the file.
    """
    try:
        with tempfile.TemporaryDirectory() as folder, _quiet():
            model = _simplified(source, Path(folder, "simple.onnx"))
            has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)
            form = form or ("unsigned" if has_convolutions else "dynamic")
            _quantize(model, target, feeds, form)
    except Exception as error:  # its errors share no base class
        raise QuantizeError(
            f"onnxruntime cannot quantize {source.name} to int8 ({first_line(error)})."
        ) from error
    return form


def _simplified(source: Path, path: Path) -> onnx.ModelProto:
    """Constants folded and BatchNorm fused, as onnxruntime's own preprocessing does it."""
    options = session_options(threads=1, kernels=False)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    model = load_onnx(source)
    if layer_nodes(model):
        float_twin(model)
    look_for_data_in(options, source.parent)
    onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    model = onnx.load(path)
    # The quantizers transpose weights, and then trip over the shapes recorded for them.
    del model.graph.value_info[:]
    # It declares every domain that the process knows, ours with a version that no file can have.
    for opset in list(model.opset_import):
        if opset.domain in (KERNEL_DOMAIN, STANDARD_DOMAIN):
            model.opset_import.remove(opset)
    return model


def _quantize(model: onnx.ModelProto, target: Path, feeds: Feeds, form: Form) -> None:
    from onnxruntime import quantization

    if form == "dynamic":
        quantization.quantize_dynamic(model, target, per_channel=True)
        return

    class Reader:
        rest = iter(feeds)

        def get_next(self) -> Mapping[str, NDArray[Any]] | None:
            return next(self.rest, None)

    types = quantization.QuantType
    activations = types.QUInt8 if form == "unsigned" else types.QInt8
    quantization.quantize_static(
        model, target, Reader(), per_channel=True, activation_type=activations
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The tools give advice through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
