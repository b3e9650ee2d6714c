"""Example inputs for a model that comes without data: from --input-shape, or from its layers."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from quantize_tool.inputs import limits
from quantize_tool.support.errors import InputError, is_out_of_memory
from quantize_tool.support.sizes import parse_sizes

_DTYPES = {"float32": torch.float32, "int64": torch.int64, "int32": torch.int32, "bool": torch.bool}
_SIDES = (28, 32, 224, 64, 96, 128, 48, 16, 8, 256, 299, 384)
_LENGTHS = (128, 256, 512, 1024, 100, 1000, 16000, *range(2, 512))
_STEPS = 32
_ROWS = 2
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def parse_shape(text: str) -> tuple[tuple[int, ...], torch.dtype | None]:
    sizes, _, dtype = text.partition(":")
    if dtype and dtype not in _DTYPES:
        raise InputError(
            f"Cannot read --input-shape {text}. The type, as in 1,128:int64, must be one of "
            f"{', '.join(_DTYPES)}."
        )
    shape = parse_sizes(sizes)
    limits.check_tensor("--input-shape", shape, 4)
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


def example_from_flags(model: nn.Module, flags: Sequence[str]) -> tuple[Tensor, ...]:
    """An input with no stated type is float32, unless the model only runs on integers there."""
    parsed = [parse_shape(flag) for flag in flags]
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
    """Layers may be declared in any order, so try a few of them as the first."""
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
        "The input shape cannot be inferred from the model's layers. Give it with --input-shape, "
        "batch first and once for each input, as in --input-shape 1,3,224,224; or give --data."
    )
