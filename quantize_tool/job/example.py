"""An example of a model's inputs: from its data, from a given shape, or from its layers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool import inputs
from quantize_tool.capture.sequence_first import as_model_takes
from quantize_tool.capture.structure import map_leaves
from quantize_tool.inputs import Split, limits
from quantize_tool.job.sources import Sources
from quantize_tool.support.batches import Batch, Rows, in_order
from quantize_tool.support.errors import InputError, is_out_of_memory
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.support.shapes import parse_sizes

_DTYPES = {"float32": torch.float32, "int64": torch.int64, "int32": torch.int32, "bool": torch.bool}
_SIDES = (28, 32, 224, 64, 96, 128, 48, 16, 8, 256, 299, 384)
_LENGTHS = (128, 256, 512, 1024, 100, 1000, 16000, *range(2, 512))
_STEPS = 32
_ROWS = 2
_EXAMPLE_ROWS = 8


def parse_shape(text: str) -> tuple[tuple[int, ...], torch.dtype | None]:
    sizes, _, dtype = text.partition(":")
    if dtype and dtype not in _DTYPES:
        raise InputError(
            f"Cannot read {Option('input_shape', text)}. The type, as in 1,128:int64, must be one "
            f"of {', '.join(_DTYPES)}."
        )
    shape = parse_sizes(sizes)
    limits.check_tensor(str(Option("input_shape")), shape, 4)
    return shape, _DTYPES.get(dtype)


def _random(model: nn.Module, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        return torch.randn(tuple(shape), generator=generator)
    if dtype == torch.bool:
        return torch.zeros(tuple(shape), dtype=dtype)
    tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    return torch.randint(min(tables, default=2), tuple(shape), generator=generator, dtype=dtype)


def _accepts(model: nn.Module, *inputs: Tensor) -> bool:
    try:
        with torch.no_grad():
            model(*(x.clone() for x in inputs))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def example_of_shapes(model: nn.Module, shapes: Sequence[str]) -> tuple[Tensor, ...]:
    """Random inputs. One with no stated type is float32, unless the model needs integers there."""
    parsed = [parse_shape(text) for text in shapes]
    options = [[dtype] if dtype else [torch.float32, torch.int64] for _, dtype in parsed]
    examples = [
        tuple(
            _random(model, shape, dtype) for (shape, _), dtype in zip(parsed, dtypes, strict=True)
        )
        for dtypes in itertools.product(*options)
    ]
    return next((example for example in examples if _accepts(model, *example)), examples[0])


def _candidates(layer: nn.Module) -> Iterator[tuple[tuple[int, ...], torch.dtype]]:
    """Shapes of one row that the layer might take as the first layer, the likeliest first."""
    shapes: list[tuple[int, ...]] = []
    if isinstance(layer, nn.Embedding):
        yield from (((steps,), torch.int64) for steps in (_STEPS, 16, 8))
    elif isinstance(layer, nn.Conv1d):
        shapes = [(layer.in_channels, length) for length in _LENGTHS]
    elif isinstance(layer, nn.Conv2d | nn.Conv3d):
        # A stem that shrinks its input at once is built for large images.
        likeliest = 224 if layer.stride[-1] > 1 else 32
        likeliest = 28 if layer.in_channels == 1 else likeliest
        sides = dict.fromkeys([likeliest, *_SIDES] if isinstance(layer, nn.Conv2d) else [16, 32])
        shapes = [(layer.in_channels, *[side] * len(layer.stride)) for side in sides]
    elif isinstance(layer, nn.Linear):
        shapes = [(layer.in_features,), (_STEPS, layer.in_features)]
    elif isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        shapes = [(_STEPS, layer.input_size)]
    yield from ((shape, torch.float32) for shape in shapes)


def infer_example(model: nn.Module) -> Tensor:
    """An input that the model runs on. Several layers are tried as its first, in case of order."""
    layers = [layer for layer in model.modules() if next(_candidates(layer), None)]
    tried = set()
    for layer in layers[:8] + layers[-2:]:
        for shape, dtype in _candidates(layer):
            if (shape, dtype) not in tried:
                tried.add((shape, dtype))
                if _accepts(model, example := _random(model, (_ROWS, *shape), dtype)):
                    return example
    if not any(parameter.ndim > 1 for parameter in model.parameters()):
        raise InputError(
            "The model has nothing to quantize: no convolution or linear layer. Check the file."
        )
    raise InputError(
        "The input shape cannot be inferred from the model's layers. Give it with "
        f"{Option('input_shape')}, batch first and once for each input, as in "
        f"{Option('input_shape', '1,3,224,224')}; or give {Option('data')}."
    )


def choose_example(
    sources: Sources,
    loaded: inputs.LoadedModel,
    data: dict[Split, inputs.LoadedData],
    input_count: int,
    listener: Listener,
) -> Any:
    if sources.example_inputs is not None:
        return map_leaves(_on_cpu_in_float32, sources.example_inputs)
    for split, found in data.items():
        batch = next(in_order(found.data, _EXAMPLE_ROWS, input_count), None)
        if batch is None:
            raise InputError(f"{sources.data_name(split)} has no rows. Give at least one.")
        batch = map_leaves(_on_cpu_in_float32, batch)
        if isinstance(found.data, Rows):
            batch = as_model_takes(loaded.module, batch)
        elif all(len(x) == len(batch) for x in (*batch.args, *batch.kwargs.values())):
            # Inputs of unequal length, as a graph's nodes and edges, have no rows to cut.
            batch = batch.select(slice(_EXAMPLE_ROWS))
        if split == Split.EVALUATION:
            # The example sets activation ranges, and rows kept for scoring must shape nothing.
            return Batch(
                tuple(map(_look_alike, batch.args)),
                {n: _look_alike(x) for n, x in batch.kwargs.items()},
            )
        return batch
    if sources.input_shapes:
        return Batch(example_of_shapes(loaded.module, sources.input_shapes))
    if loaded.example is not None:
        return loaded.example
    example = infer_example(loaded.module)
    shape = ",".join(map(str, (1, *example.shape[1:])))
    listener.note(
        f"Inferred the input shape {shape}. If your inputs differ, give {Option('input_shape')}."
    )
    return Batch((example,))


def _on_cpu_in_float32(_: str, value: Any) -> Any:
    """The value where the job's copy of the model is, wherever the caller's own lives."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu().float() if value.dtype in (torch.half, torch.bfloat16) else value.cpu()


def _look_alike(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x) if x.is_floating_point() and x.isfinite().all() else x
