"""Reads and updates the state that PEFT's LoRA and AdaLoRA have outside their state dict."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .copy_plan import is_dense
from .module_capture import is_flat_parameter
from .zero3 import gather_parameter


def find_lora_layers(models: Iterable[nn.Module]) -> dict[int, Any]:
    """Return the LoRA layers of `models`, by the `id` of the base weight that they merge into."""
    if (peft := sys.modules.get("peft")) is None:
        return {}
    return {
        id(layer.get_base_layer().weight): layer
        for model in models
        for layer in model.modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer) and hasattr(layer.get_base_layer(), "weight")
    }


@torch.no_grad()
def compute_merge_delta(layer: Any) -> torch.Tensor | None:
    """Return what a merge of the active adapters would add to the base weight of the LoRA `layer`.

    Returns None for a sharded layer, where that takes a collective operation that other ranks may not enter.
    """
    if not hasattr(layer, "get_delta_weight"):  # some quantized layers cannot merge
        return None
    if not all(is_dense(parameter) and not is_flat_parameter(parameter) for parameter in layer.parameters()):
        return None
    deltas = [layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.r]
    return sum(deltas[1:], deltas[0]).contiguous() if deltas else None


def update_rank_patterns(model: nn.Module) -> None:
    """Add every nonzero singular value of the AdaLoRA adapters in `model` to their `rank_pattern`.

    `save_pretrained` drops what `rank_pattern` excludes, and after a restore that pattern is of a later step.
    Deriving it from the weights also covers singular values that have regrown since they were last masked.
    """
    if (peft := sys.modules.get("peft")) is None:
        return
    tuners: list[Any] = [module for module in model.modules() if isinstance(module, peft.AdaLoraModel)]
    for tuner in tuners:
        for adapter_name, config in tuner.peft_config.items():
            for key, mask in (config.rank_pattern or {}).items():
                layer = tuner.model.get_submodule(key.rpartition(".lora_E")[0])
                singular_values = gather_parameter(layer.lora_E[adapter_name]).flatten()
                if len(singular_values) == len(mask):  # from_pretrained has already resized other layers
                    pairs = zip(mask, singular_values.tolist(), strict=True)
                    config.rank_pattern[key] = [bool(is_kept or value) for is_kept, value in pairs]
