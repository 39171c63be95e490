"""Optimisers by name, and learning-rate schedules that fit themselves to a budget."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

__all__ = ["make_optimizer", "make_schedule"]

OPTIMIZERS = ("sgd", "rmsprop", "adam", "adamw", "soap")
DECAYS = ("constant", "milestones", "step", "cosine")


class SOAP(torch.optim.Optimizer):
    """AdamW in the eigenbasis of each matrix's gradients (Vyas et al. 2024), which needs far fewer updates.

    In groups marked `matrices` one side is rotated: the input side, or the output side if that one is too wide
    for a quick eigendecomposition. All other tensors get plain AdamW.
    """

    MAX_SIDE, REFRESH_STEPS = 520, 20

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        super().__init__(
            groups, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, matrices=False, fused=True)
        )

    def _rotated(self, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        """Keep the basis up to date, and give the gradient (rows, side) in it."""
        count, side = state["count"], gradient.shape[1]
        if count == 1:
            state.update(gram=gradient.new_zeros(side, side), basis=torch.eye(side).to(gradient))
        if count % 2 == 0 or count < self.REFRESH_STEPS:
            state["gram"].addmm_(gradient.T, gradient, beta=0.95)
        if count % self.REFRESH_STEPS == 0 or count in (2, 5, 10):
            gram = state["gram"].cpu().double().nan_to_num()  # in float32 it can fail to converge
            gram = gram / (gram.trace() + 1e-30) + 1e-9 * torch.eye(side)
            basis = torch.linalg.eigh(gram)[1].to(gradient).contiguous()
            state["mean"] = state["mean"] @ (state["basis"].T @ basis)  # the squares keep their sorted places
            state["basis"] = basis
        return gradient @ state["basis"]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, gradients, states = [], [], []
            for parameter in (p for p in group["params"] if p.grad is not None):
                state, weight, gradient = self.state[parameter], parameter, parameter.grad
                if group["matrices"]:
                    weight, gradient = weight.view(len(weight), -1), gradient.flatten(1)
                    if weight.shape[1] > self.MAX_SIDE:
                        weight, gradient = weight.T, gradient.T
                if not state:
                    state.update(count=0, step=weight.new_zeros(()))  # the same number, on the host and on the device
                    state.update(mean=weight.new_zeros(weight.shape), square=weight.new_zeros(weight.shape))
                state["count"] += 1
                rotate = group["matrices"] and weight.shape[1] <= self.MAX_SIDE
                gradients.append(self._rotated(gradient, state) if rotate else gradient.contiguous())
                weights.append(weight)
                states.append(state)
            updates = [torch.zeros_like(gradient) for gradient in gradients]  # fused Adam moves these from zero
            means, squares, steps = ([state[name] for state in states] for name in ("mean", "square", "step"))
            settings = dict(lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"])
            unused = dict[str, Any](weight_decay=0.0, amsgrad=False, maximize=False)
            adam(updates, gradients, means, squares, [], steps, fused=True, **settings, **unused)
            kept = 1 - group["lr"] * group["weight_decay"]
            for weight, update, state in zip(weights, updates, states, strict=True):
                if "basis" in state:
                    weight.addmm_(update, state["basis"].T, beta=kept)
                else:
                    torch.add(update, weight, alpha=kept, out=weight)


def make_optimizer(
    model: nn.Module,
    name: str,
    lr: float,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    beta2: float = 0.98,
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """`momentum` is Adam's first beta. `beta2` and `eps` are not for SGD or RMSprop."""
    weights = list(model.parameters())
    if name == "soap":
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        matrices = {w for w in weights if w.ndim > 1 and min(w.shape[:2]) >= 16} - tables
        groups = [
            dict(params=[w for w in weights if w in matrices], matrices=True),
            dict(params=[w for w in weights if w not in matrices], weight_decay=0.0),
        ]
        return SOAP(groups, lr, (momentum, beta2), eps, weight_decay)
    if name in ("adam", "adamw"):
        kind = torch.optim.Adam if name == "adam" else torch.optim.AdamW
        return kind(weights, lr, (momentum, beta2), eps, weight_decay, fused=True)
    if name == "sgd":
        return torch.optim.SGD(weights, lr, momentum=momentum, weight_decay=weight_decay, fused=True)
    if name == "rmsprop":  # torch has no fused one
        return torch.optim.RMSprop(weights, lr, momentum=momentum, weight_decay=weight_decay)
    raise ValueError(f"unknown optimiser {name!r}; choose from {', '.join(OPTIMIZERS)}")


def make_schedule(
    decay: str = "cosine",
    warmup_steps: int = 0,
    factor: float = 0.5,
    milestones: Sequence[float] = (0.5, 0.75),
    every_steps: int = 100_000,
) -> Callable[[int, float], float]:
    """Give a function from (updates done, share of the budget spent) to the rate's multiplier.

    Warm-up ends after `warmup_steps` or a tenth of the budget, whichever comes first. The rate is then
    multiplied by `factor` at each of `milestones` (shares of the budget) or each `every_steps`, or follows
    half a cosine down to 1%.
    """
    if decay not in DECAYS:
        raise ValueError(f"unknown decay {decay!r}; choose from {', '.join(DECAYS)}")

    def multiplier(step: int, spent: float) -> float:
        warm = min(1.0, max((step + 1) / max(warmup_steps, 1), 10 * spent))
        if decay == "cosine":
            return warm * (0.01 + 0.99 * math.cos(math.pi / 2 * spent) ** 2)
        drops = {"constant": 0, "milestones": sum(spent >= share for share in milestones), "step": step // every_steps}
        return warm * factor ** drops[decay]

    return multiplier
