"""Hard activations that pass a gradient."""

from torch import Tensor, nn

from quantize_tool.schemes import estimators


class _Estimated(nn.Module):
    def __init__(self, estimator: str = "clipped") -> None:
        super().__init__()
        self.estimator = estimators.check_estimator(estimator)

    def extra_repr(self) -> str:
        return f"estimator={self.estimator!r}"


class Sign(_Estimated):
    """-1 below zero, else +1.

    The gradient is g * [|x| <= 1] for the estimator "clipped", g for "identity" and
    g * max(0, 2 - 2|x|) for "bireal".

    Args:
        estimator: "clipped", "identity" or "bireal".

    Example:
        >>> qt.nn.Sign()(torch.tensor([-1.5, 0.0, 0.7]))
        tensor([-1.,  1.,  1.])
    """

    def forward(self, x: Tensor) -> Tensor:
        return estimators.sign(x, self.estimator)


class Step(_Estimated):
    """1 above zero, else 0.

    Args:
        estimator: As for `Sign`.

    Example:
        >>> qt.nn.Step()(torch.tensor([-1.5, 0.0, 0.7]))
        tensor([0., 0., 1.])
    """

    def forward(self, x: Tensor) -> Tensor:
        return estimators.step(x, self.estimator)


class Round(nn.Module):
    """The nearest integer, ties to even. The gradient is g.

    Example:
        >>> qt.nn.Round()(torch.tensor([-1.5, 0.0, 0.7]))
        tensor([-2.,  0.,  1.])
    """

    def forward(self, x: Tensor) -> Tensor:
        return estimators.round_through(x)


class TopK(nn.Module):
    """Each sample's `k` largest magnitudes, and zeros. The gradient is g where a value is kept.

    Args:
        k: A count, or a share below 1. The earliest values win a tie.

    Example:
        >>> qt.nn.TopK(1)(torch.tensor([[1.0, -3.0, 2.0]]))
        tensor([[ 0., -3.,  0.]])
    """

    def __init__(self, k: float) -> None:
        super().__init__()
        self.k = estimators.check_k(k)

    def forward(self, x: Tensor) -> Tensor:
        return estimators.top_k(x, self.k)

    def extra_repr(self) -> str:
        return f"k={self.k}"
