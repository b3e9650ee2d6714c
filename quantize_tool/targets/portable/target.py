"""The steps of an export for `portable`."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize_tool.formats.layers import KERNEL_DOMAIN, STANDARD_DOMAIN, PackedLayer
from quantize_tool.formats.transformer import Attention
from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.lowering.passes.attention_fusion import fuse_attention
from quantize_tool.lowering.passes.byte_sums import fuse_byte_sums
from quantize_tool.lowering.passes.caches import fuse_caches, has_cache
from quantize_tool.lowering.passes.fusion import fuse_endings
from quantize_tool.lowering.passes.integers import keep_integers
from quantize_tool.lowering.passes.layer_norms import take_layer_norms
from quantize_tool.lowering.passes.layouts import put_channels_last
from quantize_tool.lowering.passes.projections import merge_projections
from quantize_tool.lowering.passes.rms_norms import fuse_rms_norms
from quantize_tool.lowering.passes.siblings import fuse_gates, merge_cached_projections
from quantize_tool.schemes.presets import INT8
from quantize_tool.targets.nodes import NodeWriter, write_steps
from quantize_tool.targets.onnx_target import OnnxTarget
from quantize_tool.targets.packing import PACKINGS
from quantize_tool.targets.portable.kernel_rule import (
    fuses_attention,
    layers_on_levels,
    suits_library,
    suits_single_rows,
)


def _choose_layouts(graph: LayerGraph) -> None:
    put_channels_last(graph, layers_on_levels([layer for _, layer in graph.steps(PackedLayer)]))


def _fuse_transformers(graph: LayerGraph) -> None:
    is_decoder = has_cache(graph)
    if is_decoder or fuses_attention([layer for _, layer in graph.steps(PackedLayer)]):
        fuse_attention(graph)
    if is_decoder:
        for rewrite in (fuse_caches, merge_cached_projections, fuse_gates, fuse_rms_norms):
            rewrite(graph)
    if is_decoder or any(graph.steps(Attention)):
        merge_projections(graph)
        take_layer_norms(graph)


def write(graph: LayerGraph) -> None:
    is_decoder = has_cache(graph)

    def write_layer(
        writer: NodeWriter, layer: PackedLayer, operands: Sequence[ir.Value]
    ) -> ir.Node:
        makers = (value.producer() for value in operands)
        follows_kernel = any(node and node.domain == KERNEL_DOMAIN for node in makers)
        is_taken = suits_library(layer, graph.example_shapes[layer.name], follows_kernel)
        is_taken |= is_decoder and suits_single_rows(layer)
        return writer.node(layer, KERNEL_DOMAIN if is_taken else STANDARD_DOMAIN, *operands)

    write_steps(graph, write_layer, is_decoder)


TARGET = OnnxTarget(
    "portable",
    passes=(_choose_layouts, fuse_endings, keep_integers, fuse_byte_sums, _fuse_transformers),
    write=write,
    packings=PACKINGS,
    needs_kernels=True,
    suits_int8_kernels=True,
    fast_activations=(INT8, INT6),
    labels_exports=False,
)
