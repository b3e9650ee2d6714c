"""Time by layer, from onnxruntime's profiler.

onnxruntime names the steps of an inlined function after the function, not after the node that
called it. So each layer gets its own copy of its functions, under a name that holds its number.
"""

import json
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path

import onnx
import onnxruntime

from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.runtime.bench_inputs import Feed
from quantize_tool.runtime.reader import layer_nodes, load_onnx
from quantize_tool.runtime.session import PROVIDERS, look_for_data_in, session_options
from quantize_tool.support.files import scratch_folder

_TAG = re.compile(r"QtLayer(\d+)_")
_LEAST_RUNS, _MOST_RUNS = 3, 50


def profile(
    path: Path, feed: Feed, threads: int, kernels: bool, seconds: float
) -> dict[str, float]:
    """Median seconds a run, by layer name in graph order; other steps follow as `(Operator)`."""
    model = load_onnx(path)
    layers = [node.name for node in layer_nodes(model)]
    outputs = _tag_layers(model, kernels)
    with scratch_folder() as folder:
        options = session_options(threads=threads, kernels=kernels)
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        look_for_data_in(options, path.parent)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
        deadline = time.perf_counter() + seconds
        for runs in range(1, _MOST_RUNS + 1):
            session.run(None, feed)
            if runs >= _LEAST_RUNS and time.perf_counter() > deadline:
                break
        events = json.loads(Path(session.end_profiling()).read_text())
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            step = event["name"].removesuffix("_kernel_time")
            times[step, event["args"]["op_name"]].append(event["dur"] / 1e6)
    totals = dict.fromkeys(layers, 0.0)
    for (step, operator), samples in times.items():
        # A fusion may name its result after the value that it gives.
        tag = _TAG.search(step) or _TAG.search(outputs.get(step.removesuffix("_nchwc"), ""))
        owner = layers[int(tag[1])] if tag else f"({operator})"
        totals[owner] = totals.get(owner, 0.0) + statistics.median(samples) * len(samples) / runs
    return totals


def _tag_layers(model: onnx.ModelProto, kernels: bool) -> dict[str, str]:
    """Rename in place, and return each layer's tag by the name of its output."""
    functions = {(function.domain, function.name): function for function in model.functions}

    def call_a_copy(node: onnx.NodeProto, tag: str) -> None:
        if original := functions.get((node.domain, node.op_type)):
            copy = model.functions.add()
            copy.CopyFrom(original)
            node.op_type = copy.name = f"{tag}{len(model.functions)}"
            for number, step in enumerate(copy.node):
                step.name = f"{tag}step{number}"
                call_a_copy(step, tag)

    outputs = {}
    for number, node in enumerate(layer_nodes(model)):
        node.name = outputs[node.output[0]] = f"QtLayer{number}_"
        if not (kernels and node.domain == KERNEL_DOMAIN):
            call_a_copy(node, node.name)
    return outputs
