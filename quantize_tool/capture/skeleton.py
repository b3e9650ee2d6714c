"""A model's code and settings without its weights, so that another call can be captured later."""

import pickle
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from quantize_tool.capture.copying import named_state, private_copy
from quantize_tool.support.errors import InputError


class Skeleton:
    def __init__(self, model: nn.Module) -> None:
        hollow = {id(tensor): _without_values(tensor) for tensor in named_state(model)[0].values()}
        self._model: nn.Module | None = private_copy(model, hollow)

    def holding(self, state: Mapping[str, Tensor]) -> nn.Module:
        """The float model on these tensors."""
        if self._model is None:
            raise InputError(
                "This copy cannot compute a loss from labels, because the original model could "
                "not be pickled with it. Use quantize_tool.save and load instead."
            )
        hollow = named_state(self._model)[0]
        return private_copy(self._model, {id(hollow[name]): state[name] for name in hollow})

    def __getstate__(self) -> dict[str, Any]:
        """The state without code that cannot be pickled, since the graphs need none of it."""
        try:
            pickle.dumps(self._model)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            return {"_model": None}
        return vars(self)


def _without_values(tensor: Tensor) -> Tensor:
    hollow = tensor.detach().to("meta")
    return nn.Parameter(hollow, False) if isinstance(tensor, nn.Parameter) else hollow
