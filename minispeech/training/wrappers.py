"""Seeing through torch.compile and DistributedDataParallel, and putting a model back in the modes that it had."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def _inside(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return _inside(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _inside(compiled)


@contextlib.contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """The model without its wrappers, at any depth, so that its state dict has the plain keys."""
    model = _inside(model)
    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and _inside(child) is not child
    ]
    for parent, name, wrapper in wrappers:
        parent._modules[name] = _inside(wrapper)
    try:
        yield model
    finally:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = wrapper


@contextlib.contextmanager
def without_ddp_messages(model: nn.Module) -> Iterator[None]:
    """The Trainer shares gradients and buffers itself. DDP would do it again, and wait for ranks that skip a batch."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                module.require_forward_param_sync = False
                stack.enter_context(module.no_sync())
        yield


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode. Afterwards each submodule has its own mode again, so a frozen one stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents come first
            if module.training != training:
                module.train(training)
