"""Sessions on a single layer, through the kernel library or through the layer's function."""

import os
from unittest import mock

import numpy as np
import pytest
from onnxruntime import InferenceSession

from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.formats.levels import INPUT_LEVELS, TO_CHANNELS_LAST
from quantize_tool.lowering.geometry import output_shape
from quantize_tool.runtime import library_path
from quantize_tool.runtime.session import create_session, session_options
from tests.layer_models import single_layer_model

ENCODINGS = ["binary", "ternary", "ternary2", "int4"]
INPUT_KINDS = ["float", "int8", "ternary", "binary"]
VECTOR_SETS = ["amx", "avx512", "avxvnni", "avx2", "i8mm", "neondot", "neon"]


def kernel_model(layer):
    """Without its functions the node cannot run at all unless the library takes it."""
    model = single_layer_model(layer, KERNEL_DOMAIN)
    del model.functions[:]
    return model


def load(model, instruction_set="", threads=1):
    options = session_options(threads=threads, kernels=False)
    options.log_severity_level = 4
    # .ci/kernels names a sanitized build.
    library = os.environ.get("KERNEL_LIBRARY_UNDER_TEST") or library_path()
    options.register_custom_ops_library(library)
    with mock.patch.dict(os.environ, QUANTIZE_TOOL_ISA=instruction_set):
        return InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def kernel_session(layer, instruction_set="", threads=1):
    try:
        return load(kernel_model(layer), instruction_set, threads)
    except Exception as error:
        if "but this processor runs" in str(error):
            pytest.skip(f"this processor lacks {instruction_set}")
        raise


def function_session(layer):
    return create_session(single_layer_model(layer, KERNEL_DOMAIN).SerializeToString(), threads=1)


def random_feed(layer, shape, seed=0):
    rng = np.random.default_rng(seed)
    feed = {"x": rng.standard_normal(shape, np.float32)}
    if layer.has_residual:
        feed["residual"] = rng.standard_normal(output_shape(layer, shape), np.float32)
    if layer.takes_levels:
        levels = np.array(INPUT_LEVELS[layer.input_kind])
        feed["x"] = rng.choice(levels - levels[0], shape).astype(np.uint8)
        if layer.residual_scale:
            feed["residual"] = rng.integers(255, size=feed["residual"].shape, dtype=np.uint8)
        feed = {name: x.transpose(TO_CHANNELS_LAST).copy() for name, x in feed.items()}
    return feed


def run(session, feed):
    return session.run(None, feed)[0]
