"""Ternary and binary layers for training from scratch.

Each takes the arguments of its torch.nn namesake, and `scheme` by keyword.
"""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from quantize_tool.schemes.presets import weight_quantizer
from quantize_tool.schemes.weights import WeightQuantizer
from quantize_tool.support.errors import InputError

_DEFAULT_SCHEMES = {"ternary": "ttq", "binary": "binary"}


class _Quantized(nn.Module):
    _encoding: ClassVar[str]
    weight: Tensor

    def __init__(self, *args: Any, scheme: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        default = _DEFAULT_SCHEMES[self._encoding]
        self.scheme = scheme or default
        self.weight_quantizer = weight_quantizer(self.scheme, len(self.weight))
        if self.weight_quantizer.encoding != self._encoding:
            raise InputError(
                f"{type(self).__name__} needs a {self._encoding} scheme such as '{default}', "
                f"but '{self.scheme}' is {self.weight_quantizer.encoding}."
            )
        self.weight_quantizer.to(self.weight.device, self.weight.dtype)
        self.weight_quantizer.tracking = True
        self._fit_scales()
        self._freeze_idle_scales()

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if "weight_quantizer" in self._modules:
            self._fit_scales()

    def _fit_scales(self) -> None:
        self.weight_quantizer.fit(self.weight.detach().flatten(1))

    def _freeze_idle_scales(self) -> None:
        """A scale that follows the weights is not learned, and distributed training must know."""
        if type(self.weight_quantizer).forward is WeightQuantizer.forward:
            self.weight_quantizer.log_scale.requires_grad_(False)

    def _quantized_weight(self) -> Tensor:
        rows: Tensor = self.weight_quantizer(self.weight.flatten(1))
        return rows.reshape(self.weight.shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"


class _Linear(_Quantized, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self._quantized_weight(), self.bias)


class _Conv(_Quantized, nn.modules.conv._ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self._conv_forward(input, self._quantized_weight(), self.bias)
        return output


class TernaryLinear(_Linear):
    """nn.Linear with ternary weights.

    Args:
        scheme: "ttq" (the default), "ttq:threshold=0.05", "twn" or "bitnet".

    Example:
        >>> qt.nn.TernaryLinear(16, 4)(x).shape
        torch.Size([512, 4])
    """

    _encoding = "ternary"


class TernaryConv1d(_Conv, nn.Conv1d):
    """nn.Conv1d with the weights of `TernaryLinear`.

    Args:
        scheme: As for `TernaryLinear`.

    Example:
        >>> qt.nn.TernaryConv1d(1, 4, 3)(x[:, None]).shape
        torch.Size([512, 4, 14])
    """

    _encoding = "ternary"


class TernaryConv2d(_Conv, nn.Conv2d):
    """nn.Conv2d with the weights of `TernaryLinear`.

    Args:
        scheme: As for `TernaryLinear`.

    Example:
        >>> qt.nn.TernaryConv2d(1, 4, 3)(x.view(512, 1, 4, 4)).shape
        torch.Size([512, 4, 2, 2])
    """

    _encoding = "ternary"


class BinaryLinear(_Linear):
    """nn.Linear with the weights mean|w| * sign(w) in each output channel.

    Args:
        scheme: "binary" (the default), or a binary scheme of your own.

    Example:
        >>> qt.nn.BinaryLinear(16, 4)(x).shape
        torch.Size([512, 4])
    """

    _encoding = "binary"


class BinaryConv1d(_Conv, nn.Conv1d):
    """nn.Conv1d with the weights of `BinaryLinear`.

    Args:
        scheme: "binary" (the default), or a binary scheme of your own.

    Example:
        >>> qt.nn.BinaryConv1d(1, 4, 3)(x[:, None]).shape
        torch.Size([512, 4, 14])
    """

    _encoding = "binary"


class BinaryConv2d(_Conv, nn.Conv2d):
    """nn.Conv2d with the weights of `BinaryLinear`.

    Args:
        scheme: "binary" (the default), or a binary scheme of your own.

    Example:
        >>> qt.nn.BinaryConv2d(1, 4, 3)(x.view(512, 1, 4, 4)).shape
        torch.Size([512, 4, 2, 2])
    """

    _encoding = "binary"
