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
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "matrices": False}
        super().__init__(groups, {**defaults, "fused": True})  # so that loading a state puts `step` on the device

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update. `closure`, if given, computes the gradients first, and its loss is returned."""
        loss = closure() if closure else None
        for group in self.param_groups:
            self._step_group(**group)
        return loss

    @torch.no_grad()
    def _step_group(
        self,
        params: list[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        matrices: bool,
        **_: Any,
    ) -> None:
        weights: list[Any] = [weight for weight in params if weight.grad is not None]
        states = [self.state[weight] for weight in weights]

        # Into each tensor's eigenbasis.
        gradients = []
        for weight, state in zip(weights, states, strict=True):
            gradient = weight.grad.flatten(1) if matrices else weight.grad  # (out, in)
            if matrices and self._is_wide(weight):
                gradient = gradient.T
            if not state:  # `count` is on the host; `step` is the same number on the device, for fused Adam
                mean = gradient.new_zeros(gradient.shape)
                state.update(count=0, step=gradient.new_zeros(()), mean=mean, square=mean.clone())
            state["count"] += 1
            if matrices and not self._is_wide(gradient):
                self._follow_basis(gradient, state)
                gradient = gradient @ state["basis"]
            gradients.append(gradient.contiguous())

        # Adam there. It moves these tensors from zero, so that they end as the updates.
        updates = [torch.zeros_like(gradient) for gradient in gradients]
        beta1, beta2 = betas
        adam(
            params=updates,
            grads=gradients,
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

        # And back, with decoupled weight decay.
        for weight, update, state in zip(weights, updates, states, strict=True):
            if "basis" in state:
                update = update @ state["basis"].T
            if matrices and self._is_wide(weight):
                update = update.T
            torch.add(update.view_as(weight), weight, alpha=1 - lr * weight_decay, out=weight)

    def _is_wide(self, matrix: Tensor) -> bool:
        """Whether the rows of a matrix (rows, ...) are too long to rotate."""
        return matrix.numel() > len(matrix) * self.MAX_SIDE

    def _follow_basis(self, gradient: Tensor, state: dict[str, Any]) -> None:
        """Add a gradient (rows, side) to the gram matrix, and now and then find its eigenvectors anew."""
        count = state["count"]
        _, side = gradient.shape
        if count == 1:
            state.update(gram=gradient.new_zeros(side, side), basis=torch.eye(side).to(gradient))
        gram = state["gram"]
        if count % 2 == 0 or count < self.REFRESH_STEPS:  # later, every other gradient is enough
            gram.addmm_(gradient.T, gradient, beta=self.GRAM_DECAY)
        if count % self.REFRESH_STEPS == 0 or count in self.EARLY_REFRESHES:
            gram = gram.cpu().double().nan_to_num()  # in float32 it can fail to converge
            gram = gram / (gram.trace() + 1e-30) + self.RIDGE * torch.eye(side)
            basis = torch.linalg.eigh(gram).eigenvectors.to(gradient)
            rotation = state["basis"].T @ basis
            state.update(mean=state["mean"] @ rotation, basis=basis)  # the squares keep their sorted places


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
            {"params": [w for w in weights if w in matrices], "matrices": True},
            {"params": [w for w in weights if w not in matrices], "weight_decay": 0.0},
        ]
        return SOAP(groups, lr=lr, betas=(momentum, beta2), eps=eps, weight_decay=weight_decay)
    moments = {"betas": (momentum, beta2), "eps": eps, "fused": True}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "adam": (torch.optim.Adam, moments),
        "adamw": (torch.optim.AdamW, moments),
        "sgd": (torch.optim.SGD, {"momentum": momentum, "fused": True}),
        "rmsprop": (torch.optim.RMSprop, {"momentum": momentum}),  # torch has no fused one
    }
    kind, options = kinds[name]
    return kind(weights, lr, weight_decay=weight_decay, **options)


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

    def multiplier(step: int, spent: float) -> float:
        warm = min(1.0, max((step + 1) / max(warmup_steps, 1), WARMUP_SHARES * spent))
        decayed = {
            "constant": 1,
            "milestones": factor ** sum(spent >= share for share in milestones),
            "step": factor ** (step // every_steps),
            "cosine": COSINE_FLOOR + (1 - COSINE_FLOOR) * math.cos(math.pi / 2 * spent) ** 2,
        }
        return (initial + (1 - initial) * warm) * decayed[decay]

    return multiplier
