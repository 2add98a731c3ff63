"""Muon for the blocks' large matrices and AdamW for the rest, with no host sync, so a CUDA graph can hold it."""

import torch
from network import Weights
from torch import Tensor

MUON_RATE, MUON_DECAY, MUON_MOMENTUM = 0.012, 0.05, 0.95
ADAM_RATE, ADAM_DECAY = 0.003, 0.05


class Optimiser:
    def __init__(self, weights: Weights) -> None:
        self._parameters = list(weights.values())
        device = self._parameters[0].device
        self._muon_rate, self._adam_rate = torch.zeros((), device=device), torch.zeros((), device=device)
        by_shape: dict[torch.Size, list[Tensor]] = {}
        decayed, undecayed = [], []
        for name, value in weights.items():
            if value.ndim != 2 or name.endswith("r_k"):
                undecayed.append(value)
            elif name.startswith("blocks.") and name.endswith(".weight"):
                by_shape.setdefault(value.shape, []).append(value)
            else:
                decayed.append(value)
        self._muon_groups = [
            (group, torch.zeros(len(group), *shape, device=device)) for shape, group in by_shape.items()
        ]
        self._adam = torch.optim.AdamW(
            [{"params": decayed, "weight_decay": ADAM_DECAY}, {"params": undecayed, "weight_decay": 0.0}],
            lr=self._adam_rate,
            betas=(0.9, 0.98),
            eps=1e-12,
            fused=True,
            capturable=device.type == "cuda",
        )

    def scale_rates(self, scale: float) -> None:
        self._muon_rate.fill_(MUON_RATE * scale)
        for group in self._adam.param_groups:
            group["lr"].fill_(ADAM_RATE * scale)

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, then drop them."""
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._adam.step()
        for group, momentum in self._muon_groups:
            gradients = torch.stack([matrix.grad for matrix in group])
            momentum.lerp_(gradients, 1 - MUON_MOMENTUM)
            rows, columns = group[0].shape
            updates = _orthogonalise(gradients.lerp(momentum, MUON_MOMENTUM)) * max(1, rows / columns) ** 0.5
            updates = self._muon_rate * (MUON_DECAY * torch.stack(group) + updates)
            for matrix, update in zip(group, updates, strict=True):
                matrix.sub_(update)
        for parameter in self._parameters:
            parameter.grad = None


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1 with Muon's quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
