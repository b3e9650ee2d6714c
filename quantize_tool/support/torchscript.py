"""The refusal of scripted and traced modules."""

from torch import jit, nn

from quantize_tool.support.errors import InputError


def refuse_torchscript(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if isinstance(part, jit.ScriptModule):
            raise InputError(
                f"{f'The layer {name}' if name else 'The model'} is TorchScript, whose layers "
                "cannot be replaced. Build it from its Python class, without torch.jit.script or "
                "trace, and give that the weights with load_state_dict(scripted.state_dict())."
            )
