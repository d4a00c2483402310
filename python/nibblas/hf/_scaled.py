"""AWQ's `act.scales`. It multiplies the next layer's weights by them, and divides its input."""

import torch
from torch import Tensor


class ScaledActivation(torch.nn.Module):
    def __init__(self, act: torch.nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x) / self.scales
        return y
