"""Refuses what would spoil an accelerated model: moving it, casting it, or saving weights that no loader reads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from octavo.ops.checks import dtype_name


def guard(model: Any, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
    """Guards the converted `layers`, their blocks, and every part of `model` that holds one."""
    places = {block: next(layer.buffers()).device for layer in layers for block in layer.modules()}
    for part in model.modules():
        if devices := {places[inner] for inner in part.modules() if inner in places}:
            vars(part)["_apply"] = functools.partial(_stay, part, devices, dtype)
            if isinstance(part, PreTrainedModel):
                vars(part)["save_pretrained"] = _refuse_saving
    # A model without a head may be part of one that we cannot reach, and whose `save_pretrained` asks for its state.
    if model.base_model is model:
        model.register_state_dict_pre_hook(_refuse_saving_as_part)


def _stay(
    part: nn.Module, devices: set[torch.device], dtype: torch.dtype, change: Callable[[Tensor], Tensor], **_: object
) -> nn.Module:
    """In place of what `to`, `cuda` and `half` call, which would cast the quantized values and their scales."""

    def changes(device: torch.device, dtype: torch.dtype) -> bool:
        changed = change(torch.empty(0, dtype=dtype, device=device))
        return (changed.device, changed.dtype) != (device, dtype)

    for device in devices:
        if changes(device, dtype):
            raise ValueError(
                f"an accelerated model's weights are laid out for {dtype_name(dtype)} on {device}: "
                "move or cast the model before accelerate"
            )
    # Ours are buffers, so these are of the parts that stay as they are, such as a head that was added later.
    for name, weight in part.named_parameters():
        if changes(weight.device, weight.dtype):
            raise ValueError(f"an accelerated model does not move or cast {name}: move or cast its module by itself")
    return part


def _refuse_saving(*args: object, **options: object) -> NoReturn:
    raise ValueError("an accelerated model cannot be saved, since no loader reads its weights: save it before")


def _refuse_saving_as_part(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    if prefix:
        _refuse_saving()
