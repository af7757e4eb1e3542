"""A small acoustic model."""

import torch
from torch import Tensor, nn

from torchext.lattice import Projection


class Network(nn.Module):
    """Gives each frame's logits from a window of normalised features around it."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor, num_pdfs: int, context: int = 7, width: int = 256):
        super().__init__()
        self.context = context
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        layers: list[nn.Module] = []
        for size in (len(mean) * (2 * context + 1), width, width):
            layers += [nn.Linear(size, width), nn.ReLU(), nn.LayerNorm(width)]
        self.layers = nn.Sequential(*layers, nn.Linear(width, num_pdfs))

    def forward(self, features: Tensor, lengths: Tensor, deferred: bool = False) -> Tensor | Projection:
        """`[B, T, D]` and `[B]` to `[B, T, num_pdfs]`. If `deferred`, the last layer is left to the loss."""
        inside = torch.arange(features.shape[1], device=features.device) < lengths[:, None]
        features = (features - self.mean) / self.deviation * inside[..., None]
        padded = nn.functional.pad(features, (0, 0, self.context, self.context))
        *layers, last = self.layers
        hidden = padded.unfold(1, 2 * self.context + 1, 1).flatten(2)
        for layer in layers:
            hidden = layer(hidden)
        if deferred:
            return Projection(hidden, last.get_parameter("weight"), last.get_parameter("bias"))
        logits: Tensor = last(hidden)
        return logits
