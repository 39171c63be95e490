"""Optimisers by name, and learning-rate schedules that fit themselves to a budget."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

OPTIMIZERS = ("sgd", "rmsprop", "adam", "adamw", "soap")
DECAYS = ("constant", "milestones", "step", "cosine")
MIN_MATRIX_SIDE = 16  # SOAP rotates no weight with fewer inputs or outputs
WARMUP_SHARES = 10  # warm-up takes at most one in this many shares of the budget
COSINE_FLOOR = 0.01


class SOAP(torch.optim.Optimizer):
    """AdamW in the eigenbasis of each matrix's gradients (Vyas et al. 2024), which needs far fewer updates.

    In groups marked `matrices` one side is rotated: the input side, or the output side if that one is too wide
    for a quick eigendecomposition. All other tensors get plain AdamW.

    A tensor's state is Adam's `mean` and `square`, both in the rotated space, and for a rotated one the `gram` matrix
    (a moving sum of GᵀG) with its eigenvectors, the `basis`.
    """

    MAX_SIDE = 520
    GRAM_DECAY = 0.95
    REFRESH_STEPS = 20  # between eigendecompositions
    EARLY_REFRESHES = (2, 5, 10)  # while the gram matrix still changes fast
    RIDGE = 1e-9  # on the gram matrix at unit trace, which keeps it from being singular

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, matrices=False)
        super().__init__(groups, dict(defaults, fused=True))  # so that loading a state puts `step` on the device

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update. `closure`, if given, computes the gradients first, and its loss is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        states = [self.state[parameter] for parameter in parameters]

        # Into each tensor's eigenbasis.
        gradients = []
        for parameter, state in zip(parameters, states, strict=True):
            gradient = self._as_matrix(parameter.grad) if group["matrices"] else parameter.grad
            if not state:
                state["count"] = 0  # on the host
                state["step"] = gradient.new_zeros(())  # the same number on the device, for fused Adam
                state["mean"] = gradient.new_zeros(gradient.shape)
                state["square"] = gradient.new_zeros(gradient.shape)
            state["count"] += 1
            if group["matrices"] and gradient.shape[1] <= self.MAX_SIDE:
                self._follow_basis(gradient, state)
                gradient = gradient @ state["basis"]
            gradients.append(gradient.contiguous())

        # Adam there. It moves these tensors from zero, so that they end as the updates.
        updates = [torch.zeros_like(gradient) for gradient in gradients]
        adam(
            params=updates,
            grads=gradients,
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

        # And back, with decoupled weight decay.
        kept = 1 - group["lr"] * group["weight_decay"]
        for parameter, update, state in zip(parameters, updates, states, strict=True):
            weight = parameter.contiguous()  # a copy only if it is channels-last, which has no view as a matrix
            target = self._as_matrix(weight) if group["matrices"] else weight
            if "basis" in state:
                target.addmm_(update, state["basis"].T, beta=kept)
            else:
                torch.add(update, target, alpha=kept, out=target)
            if weight is not parameter:
                parameter.copy_(weight)

    def _as_matrix(self, tensor: Tensor) -> Tensor:
        """(out, in, ...) -> (rows, side), where `side` is the one to rotate."""
        matrix = tensor.flatten(1)
        return matrix.T if matrix.shape[1] > self.MAX_SIDE else matrix

    def _follow_basis(self, gradient: Tensor, state: dict[str, Any]) -> None:
        """Add a gradient (rows, side) to the gram matrix, and now and then find its eigenvectors anew."""
        count = state["count"]
        side = gradient.shape[1]
        if count == 1:
            state["gram"] = gradient.new_zeros(side, side)
            state["basis"] = torch.eye(side).to(gradient)
        if count % 2 == 0 or count < self.REFRESH_STEPS:  # later, every other gradient is enough
            state["gram"].addmm_(gradient.T, gradient, beta=self.GRAM_DECAY)
        if count % self.REFRESH_STEPS == 0 or count in self.EARLY_REFRESHES:
            gram = state["gram"].cpu().double().nan_to_num()  # in float32 it can fail to converge
            gram = gram / (gram.trace() + 1e-30) + self.RIDGE * torch.eye(side)
            basis = torch.linalg.eigh(gram).eigenvectors.to(gradient).contiguous()
            state["mean"] = state["mean"] @ (state["basis"].T @ basis)  # the squares keep their sorted places
            state["basis"] = basis


def make_optimizer(
    model: nn.Module,
    name: str,
    lr: float,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    beta2: float = 0.98,
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """The optimiser `name` (sgd, rmsprop, adam, adamw or soap) over all of the model's parameters.

    `momentum` is Adam's first beta. `beta2` and `eps` are not for SGD or RMSprop. SOAP decays only its matrices.
    """
    weights = list(model.parameters())
    if name == "soap":
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        matrices = {w for w in weights if w.ndim > 1 and min(w.shape[:2]) >= MIN_MATRIX_SIDE} - tables
        groups = [
            dict(params=[w for w in weights if w in matrices], matrices=True),
            dict(params=[w for w in weights if w not in matrices], weight_decay=0.0),
        ]
        return SOAP(groups, lr=lr, betas=(momentum, beta2), eps=eps, weight_decay=weight_decay)
    if name in ("adam", "adamw"):
        kind = torch.optim.Adam if name == "adam" else torch.optim.AdamW
        return kind(weights, lr=lr, betas=(momentum, beta2), eps=eps, weight_decay=weight_decay, fused=True)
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
    initial: float = 0.0,
) -> Callable[[int, float], float]:
    """Give a function from (updates done, share of the budget spent) to the rate's multiplier.

    Warm-up rises from the multiplier `initial`, and ends after `warmup_steps` or a tenth of the budget, whichever comes
    first. The rate is then multiplied by `factor` at each of `milestones` (shares of the budget) or each
    `every_steps`, or follows half a cosine down to 1%.
    """
    if decay not in DECAYS:
        raise ValueError(f"unknown decay {decay!r}; choose from {', '.join(DECAYS)}")

    def multiplier(step: int, spent: float) -> float:
        warm = min(1.0, max((step + 1) / max(warmup_steps, 1), WARMUP_SHARES * spent))
        warm = initial + (1 - initial) * warm
        if decay == "cosine":
            return warm * (COSINE_FLOOR + (1 - COSINE_FLOOR) * math.cos(math.pi / 2 * spent) ** 2)
        if decay == "milestones":
            passed = [share for share in milestones if spent >= share]
            return warm * factor ** len(passed)
        if decay == "step":
            return warm * factor ** (step // every_steps)
        return warm

    return multiplier
