"""The parts that differ in MiniMax-H3's pruned form.

All its modulations depend on the timestep alone, along a curve with few dimensions. A table of points on that curve,
over t in [0, 1], stands for the time embedder and the SiLU after it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from ..common.errors import InputError


def _needs_time_embedder(key: str) -> InputError:
    return InputError(
        f"{key} was trained on MiniMax-H3 with its time embedder, and this pruned model has a table in its place. "
        "Use the adapter's version for the pruned model, or a transformer that is not pruned."
    )


class Interpolation(nn.Module):
    """Each row's share in a timestep. It comes before the model's cast, which would round the timestep itself."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def forward(self, timestep: torch.Tensor) -> torch.Tensor:
        position = timestep.float().clamp(0, 1)[..., None] * (self.rows - 1)
        return (1 - (position - torch.arange(self.rows, device=timestep.device)).abs()).relu()


class TimeTable(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(rows, columns, dtype=torch.float32))

    def forward(self, shares: torch.Tensor) -> torch.Tensor:
        return (shares[..., None] * self.table).sum(-2)  # Autocast and TF32 would round a matrix product.

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A cast of the model only moves the table, since neighbouring rows differ by less than bfloat16 can tell."""

        def uncast(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(uncast, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """peft would pass over an adapter's layer that the model lacks."""
        if key := next((key for key in state_dict if key.startswith(f"{prefix}linear_")), None):
            raise _needs_time_embedder(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _FromTable(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def project(self, temb: torch.Tensor) -> torch.Tensor:
        return self.linear(temb.to(self.linear.bias.dtype))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key, tensor in state_dict.items():
            if key.startswith(f"{prefix}linear.lora_A") and tensor.shape[-1] != self.linear.in_features:
                raise _needs_time_embedder(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


class BlockModulation(_FromTable):
    def __init__(self, linear: nn.Linear, hidden_size: int) -> None:
        super().__init__(linear)
        self.hidden_size = hidden_size

    def forward(self, temb: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.project(temb).view(-1, 6 * self.hidden_size).chunk(6, -1)


class OutputNorm(_FromTable):
    def __init__(self, linear: nn.Linear, norm: nn.Module) -> None:
        super().__init__(linear)
        self.norm = norm

    def forward(self, hidden_states: torch.Tensor, temb: torch.Tensor, timestep_indices: torch.Tensor) -> torch.Tensor:
        shift, scale = (part.index_select(0, timestep_indices) for part in self.project(temb).chunk(2, -1))
        return self.norm(hidden_states) * (1 + scale) + shift
