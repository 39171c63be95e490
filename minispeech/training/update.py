"""From losses to new weights: scale, sum over ranks, unscale, check, clip and step, for one optimiser or several."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .files import say
from .folder import cannot_resume
from .ranks import Ranks
from .rates import Rate

MAX_LOSS_SCALE = 2.0**16  # under fp16 the scale starts here, and is halved after each skipped update
LOSS_SCALE_GROWS_EVERY = 2000  # steps
MAX_SKIPS_IN_A_ROW = 25  # more than the halvings that take the loss scale from its start to 1
MAX_NAMES = 8  # of parameters, in a warning


class News(NamedTuple):
    """What travels with the gradients, summed over ranks, so that all decide on the same facts."""

    asked: float  # ranks that called `step`, and did not skip their batches
    watching: float  # ranks that are inside `step` now, and so will look whether a validation is due
    signalled: float  # ranks that were told to stop
    elapsed_s: float  # from rank 0 alone
    validation_s: float  # likewise


def _values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


class Updater:
    """An update runs from `begin`, through any number of `backward` and `apply`, to `end` or `abandon`."""

    def __init__(
        self,
        model: nn.Module,
        rates: Sequence[Rate],
        ranks: Ranks,
        log: Callable[..., None],
        *,
        accumulate: int,
        scales_loss: bool,
        clip_norm: float,
        clip_value: float,
    ) -> None:
        self.rates = rates
        self.optimizers = [rate.optimizer for rate in rates]
        self.pending = list(self.optimizers)  # those that this update has not applied yet
        self.good_updates = 0
        self.torn = False  # an optimiser was interrupted half-way, so the weights must not be saved
        self._model = model
        self._ranks = ranks
        self._log = log
        self._accumulate = accumulate
        self._scales_loss = scales_loss
        self._loss_scale = MAX_LOSS_SCALE if scales_loss else 1.0
        self._clip_norm = clip_norm
        self._clip_value = clip_value
        self._order: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(model.parameters())}
        self._loss: Tensor | None = None  # summed since the last `apply`
        self._buffers: dict[str, Tensor] | None = None  # as they were at `begin`; None between updates
        self._outcomes: set[str] = set()  # of this update's optimisers: "stepped", "skipped"
        self._skips = 0  # in a row
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self.optimizers):
            raise ValueError("LBFGS runs the forward pass itself, through a closure; choose another optimiser")
        for parameter in self.outside():
            parameter.data = parameter.data.to(ranks.device)

    def outside(self) -> list[Tensor]:
        """The parameters that are trained, but are not the model's: a learnt temperature, say."""
        trained = (parameter for optimizer in self.optimizers for parameter in self._parameters(optimizer))
        own = set(self._model.parameters())
        return [parameter for parameter in trained if parameter not in own]

    def is_open(self) -> bool:
        return self._buffers is not None

    def begin(self) -> None:
        self.abandon()
        self._buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}

    def backward(self, loss: Tensor, optimizer: Optimizer | None) -> None:
        detached = loss.detach().float().reshape(1)
        self._loss = detached if self._loss is None else self._loss + detached
        scaled = loss * (self._loss_scale / self._accumulate / self._ranks.world)
        scaled.backward(inputs=None if optimizer is None else self._trainable(optimizer))

    def apply(self, optimizers: Sequence[Optimizer], news: News, step: int, spent: float) -> News:
        """Update the parameters of these optimisers, unless no rank has asked. Gives the news of all ranks."""
        loss = torch.zeros(1, device=self._ranks.device) if self._loss is None else self._loss
        for optimizer in optimizers:
            parameters = self._trainable(optimizer)
            if self._ranks.world > 1:
                norm, total_loss, shared = self._sum_over_ranks(parameters, loss, news)
            else:
                norm, total_loss = self._measure(parameters, loss)
                shared = news
            if shared.asked:
                self._step(optimizer, parameters, norm / self._loss_scale, total_loss, step, spent)
                optimizer.zero_grad()
        if shared.asked:
            self._loss = None
        self.pending = [optimizer for optimizer in self.pending if optimizer not in optimizers]
        return shared

    def end(self, step: int, asked: bool) -> None:
        """After the last `apply`. If no rank `asked`, gradients stay for the next update, as they would in PyTorch."""
        if "skipped" in self._outcomes or (not asked and self._loss is None):
            self._restore_buffers()
        if "skipped" in self._outcomes:
            self._skips += 1
            self._loss_scale = max(self._loss_scale / 2, 1.0)
        elif "stepped" in self._outcomes:
            self._skips = 0
            self.good_updates += 1
            if self._scales_loss and (step + 1) % LOSS_SCALE_GROWS_EVERY == 0:
                self._loss_scale = min(2 * self._loss_scale, MAX_LOSS_SCALE)
        if asked and len(self.optimizers) > 1:  # a later loss may have reached one that had stepped already
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        self._reset()
        if self._skips >= MAX_SKIPS_IN_A_ROW:
            skips, self._skips = self._skips, 0
            self.torn = True
            raise SystemExit(f"error: {skips} non-finite updates in a row; lower the learning rate or use fp32")

    def abandon(self) -> None:
        """Undo an update that the loop left half-way."""
        if self._buffers is None:
            return
        self._restore_buffers()
        self.drop_gradients()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self._loss = None
        self._reset()

    def drop_gradients(self) -> None:
        """Parameters that no optimiser holds get gradients too, which would pile up."""
        for parameter in self._order:
            parameter.grad = None

    def state(self) -> dict[str, Any]:
        """For the checkpoint's "trainer" key. The first optimiser's state is saved beside it."""
        return dict(
            optimizer=self.name(),
            loss_scale=self._loss_scale,
            good_updates=self.good_updates,
            more_optimizers=[optimizer.state_dict() for optimizer in self.optimizers[1:]],
            rates=[rate.state() for rate in self.rates],
            outside=[parameter.detach() for parameter in self.outside()],
        )

    def name(self) -> str:
        return " + ".join(type(optimizer).__name__ for optimizer in self.optimizers)

    def restore(self, state: Mapping[str, Any], where: str | Path) -> None:
        """The moments come from the checkpoint `state`; the peak rate, momentum and decay stay as they were given."""
        saved = state["trainer"]
        self._loss_scale = saved["loss_scale"] if self._scales_loss else 1.0
        self.good_updates = saved.get("good_updates", state["step"])
        optimizers = [state["optimizer"], *saved.get("more_optimizers", [])]
        rates = saved.get("rates", [{}])
        for rate, old, old_rate in zip(self.rates, optimizers, rates, strict=True):
            new = rate.optimizer.state_dict()
            if [group["params"] for group in old["param_groups"]] != [group["params"] for group in new["param_groups"]]:
                raise cannot_resume(where, ["the optimiser had other groups of parameters"])
            rate.optimizer.load_state_dict(new | {"state": old["state"]})
            rate.restore(old_rate, old["param_groups"], done=dict(step=state["step"], epoch=saved["epoch"]))

    def restore_outside(self, saved: Mapping[str, Any]) -> None:
        for parameter, values in zip(self.outside(), saved.get("outside", []), strict=False):
            parameter.detach().copy_(values)

    def _parameters(self, optimizer: Optimizer) -> list[Tensor]:
        """In the model's order, so that the norm's rounding does not depend on how they are grouped."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return sorted(parameters, key=lambda parameter: self._order.get(parameter, len(self._order)))

    def _trainable(self, optimizer: Optimizer) -> list[Tensor]:
        if optimizer not in self.optimizers:
            raise ValueError("this optimiser is not the Trainer's; give the Trainer a list of all of them")
        return [p for p in self._parameters(optimizer) if p.requires_grad or p.grad is not None]

    def _measure(self, parameters: list[Tensor], loss: Tensor) -> tuple[float, float]:
        """The gradients' norm and the loss: the update's one wait for the device."""
        gradients = []
        for parameter in parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
                gradients.append(_values(parameter.grad))
        norm = nn.utils.get_total_norm(gradients).to(loss.device)
        norm_value, loss_value = torch.cat([norm[None], loss]).tolist()
        return norm_value, loss_value

    def _sum_over_ranks(self, parameters: list[Tensor], loss: Tensor, news: News) -> tuple[float, float, News]:
        """`_measure` for several ranks, in one message.

        Ranks may have run different branches. Each sends zeros where it has no gradient, and a parameter that no rank
        has reached keeps none.
        """
        own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        reached = [float(p.grad is not None) for p in parameters]
        facts = torch.tensor([*news, *reached]).to(loss, non_blocking=True)
        message = torch.cat([*(gradient.flatten() for gradient in own), loss, facts])
        dist.all_reduce(message)

        *sums, tail = message.split([gradient.numel() for gradient in own] + [1 + len(facts)])
        norm = nn.utils.get_total_norm(sums).to(tail)
        norm_value, loss_value, *numbers = torch.cat([norm[None], tail]).tolist()
        shared = News(*numbers[: len(news)])
        if shared.asked:
            for parameter, gradient, total, count in zip(parameters, own, sums, numbers[len(news) :], strict=True):
                parameter.grad = gradient.copy_(total.view(gradient.shape)) if count else None
        return norm_value, loss_value, shared

    def _step(
        self, optimizer: Optimizer, parameters: list[Tensor], norm: float, loss: float, step: int, spent: float
    ) -> None:
        gradients = [_values(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if not (math.isfinite(norm) and math.isfinite(loss)):
            self._outcomes.add("skipped")
            self._name_the_cause(parameters, loss, step)
            return
        if not gradients:
            return
        if self._loss_scale != 1:
            torch._foreach_div_(gradients, self._loss_scale)  # before clipping, which needs true sizes
        if 0 < self._clip_norm < norm:
            torch._foreach_mul_(gradients, self._clip_norm / norm)
        if self._clip_value:
            for gradient in gradients:
                gradient.clamp_(-self._clip_value, self._clip_value)

        index = self.optimizers.index(optimizer)
        suffix = f"_{index + 1}" if index else ""
        self.rates[index].before_update(step, spent)
        self._log(**{f"grad_norm{suffix}": norm, f"lr{suffix}": float(optimizer.param_groups[0]["lr"])})
        self.torn = True
        optimizer.step()
        self.torn = False
        self.rates[index].after("step")
        self._outcomes.add("stepped")

    def _name_the_cause(self, parameters: list[Tensor], loss: float, step: int) -> None:
        if self._ranks.rank:
            return
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        bad = [p for p in parameters if p.grad is not None and not _values(p.grad).isfinite().all()]
        listed = ", ".join(names.get(parameter, "one outside the model") for parameter in bad[:MAX_NAMES])
        if len(bad) > MAX_NAMES:
            listed += f" and {len(bad) - MAX_NAMES} more"
        say(f"warning: step {step + 1} skipped: loss {loss:.4g}, non-finite gradients in {listed or 'none'}")

    def _restore_buffers(self) -> None:
        before = self._buffers or {}
        for name, buffer in self._model.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.detach().copy_(before[name])

    def _reset(self) -> None:
        self._buffers = None
        self._outcomes.clear()
        self.pending = list(self.optimizers)
