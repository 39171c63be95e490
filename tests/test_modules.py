"""A model that is copied out behaves as any PyTorch module does. A new model needs only a row in ROWS."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune

from minispeech.models import cpc, dcnet, dfsmn, diffspeech, tacotron, vc, vocoder

close = torch.testing.assert_close


class Row(NamedTuple):
    """Inputs are drawn from torch's generator, which the tests seed, with `dtype` as the type of their floats."""

    build: Callable  # () -> a tiny model
    loss: Callable  # (model, dtype) -> a scalar that every parameter has a part in
    use: Callable | None = None  # (model, dtype) -> tensors from a method for inference
    # Whether the loss's gradient is the derivative of its value: not if it is straight-through, scaled or stopped.
    exact: bool = True


def cpc_row(n_negatives, **options):
    def build():
        encoder = cpc.Encoder(6, channels=8, n_codes=8, z_dim=4, c_dim=4, layers=1, **options)
        return nn.ModuleDict(dict(encoder=encoder, criterion=cpc.CPCLoss(4, 4, n_steps=2, n_negatives=n_negatives)))

    def loss(model, dtype):
        z, c, vq_loss, _ = model.encoder(torch.randn(2, 6, 12, dtype=dtype))
        return model.criterion(z, c)[0] + vq_loss

    return Row(build, loss, lambda model, dtype: model.encoder.encode(torch.randn(2, 6, 12, dtype=dtype)), exact=False)


def sentences(dtype):
    batch = tacotron.collate([(torch.randint(1, 5, (n,)), torch.randn(2 * n, 16), 0) for n in (3, 2)], 2)
    return [part.to(dtype) if part.is_floating_point() else part for part in batch]


def generate(model, dtype):
    return model.generate(torch.tensor([[1]]), torch.tensor([1]), torch.tensor([0]))


def tacotron_row(attention):
    widths = {f"{part}_width": 6 for part in "embedding encoder speaker prenet decoder attention postnet".split()}
    return Row(
        lambda: tacotron.Tacotron2(5, 1, 16, attention=attention, postnet_layers=2, **widths),
        lambda model, dtype: sum(model(*sentences(dtype))[0].values()),
        generate,
    )


def diffspeech_row(**options):
    widths = {f"{part}width": 8 for part in ("", "hidden_", "predictor_", "denoiser_")}
    depths = {f"{part}_layers": 1 for part in ("encoder", "decoder", "pitch", "denoiser")}

    def loss(model, dtype):
        tokens, token_lengths, mels, mel_lengths, _, speakers = sentences(dtype)
        f0_hz = 100 + 100 * torch.rand(mels.shape[:2], dtype=dtype)
        inputs = tokens, token_lengths, mels, mel_lengths, f0_hz, speakers
        return sum(model(*inputs, diffusion=False)[0].values()) + model(*inputs, diffusion=True)[0]["diffusion"]

    def build():
        return diffspeech.DiffSpeech(
            n_symbols=5, n_speakers=1, n_mels=16, shallow_steps=3, **widths, **depths, **options
        )

    return Row(build, loss, generate, exact=False)


def dfsmn_row(**options):
    def loss(model, dtype):
        logits = model(torch.randn(2, 6, 2, 3, dtype=dtype))
        labels = torch.tensor([[0, 1, 2, 0, 0, 0], [0, 0, 3, 0, 0, 0]])
        return dfsmn.frame_loss(logits, labels) + dfsmn.detection_loss(logits, labels, n_states=2)

    return Row(lambda: dfsmn.DFSMN(3, 5, width=6, memory_width=4, left=2, n_units=2, **options), loss)


def dcnet_row(criterion, **options):
    def loss(model, dtype):
        sources = torch.randn(2, 2, 5, 9, dtype=dtype.to_complex())
        return criterion(model(sources.sum(1).abs().log(), all_heads=True), sources)

    return Row(lambda: dcnet.DCNet(9, hidden=3, embedding_dim=3, **options), loss)


def deep_clustering(heads, sources):
    return dcnet.classic_loss(heads.embeddings, sources.sum(1), sources)


def every_head(heads, sources):  # kmeans_loss stops some gradients; test_dcnet.py has its formula
    whitened = dcnet.whitened_loss(heads.embeddings, sources.abs().argmax(1), heads.gains)
    return whitened + dcnet.solo_loss(heads.solo_logits, sources)


def vocoder_row():
    def build():
        sizes = dict(width=4, layers=1, pitch_width=4, pitch_layers=1)
        return vocoder.SourceFilter(4000, n_fft=128, window=128, hop=32, n_mels=8, high_hz=2000, **sizes)

    def loss(model, dtype):
        wave = torch.randn(2, 8 * 32, dtype=dtype)
        return sum(model.losses(model.mel_magnitudes(wave).log(), wave, 100 + torch.rand(2, 9, dtype=dtype)).values())

    return Row(build, loss)


def vc_row():
    def loss(model, dtype):
        units, f0_hz = torch.randn(2, 4, 3, dtype=dtype), 100 + torch.rand(2, 5, dtype=dtype)
        mels = model(units, torch.linspace(0, 3, 5, dtype=dtype), f0_hz, torch.tensor([0, 1]))
        return model.loss(mels, torch.randn(2, 5, 6, dtype=dtype))

    return Row(lambda: vc.Decoder(2, unit_dim=3, n_mels=6, width=4, content_layers=1, voice_layers=1), loss)


ROWS = {
    "vocoder": vocoder_row(),
    "vc": vc_row(),
    "dcnet paper": dcnet_row(deep_clustering),
    "dcnet small": dcnet_row(
        every_head, residual=True, layers=1, pitches=3, pitch_channels=2, denoise=True, find_solos=True
    ),
    "cpc paper": cpc_row(n_negatives=3),
    "cpc small": cpc_row(n_negatives=0, spherical=True, warp=0.1, gain=0.4),
    "dfsmn paper": dfsmn_row(select_after=1, residual=False),
    "dfsmn small": dfsmn_row(residual=True),
    "tacotron paper": tacotron_row("location"),
    "tacotron small": tacotron_row("window"),
    "diffspeech paper": diffspeech_row(),
    "diffspeech small": diffspeech_row(mixer="conv", residual_std=0.1, symbol_dropout=0.1),
}


class Subject(nn.Module):
    """A row's model, whose call gives its loss: on the same input and with the same draws every time."""

    def __init__(self, row):
        super().__init__()
        self.row = row
        self.model = row.build()
        with torch.no_grad():
            for parameter in self.parameters():  # a layer that starts at zero would hide those before it
                parameter += 0.05 * torch.randn_like(parameter)

    def run(self, function):
        torch.manual_seed(1)
        return function(self.model, next(self.parameters()).dtype)

    def forward(self):
        return self.run(self.row.loss)

    def layers(self):
        """The modules that hold parameters or are leaves, but for one that torch's own attention never calls."""
        return {
            name: layer
            for name, layer in self.model.named_modules()
            if (list(layer.parameters(recurse=False)) or not list(layer.children())) and not name.endswith("out_proj")
        }

    def weighted_layers(self):
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.LayerNorm)
        return [layer for layer in self.layers().values() if isinstance(layer, kinds) and layer.weight is not None]


@pytest.fixture(params=ROWS)
def subject(request):
    return Subject(ROWS[request.param])


def modes(model):
    return [layer.training for layer in model.modules()]


def test_hooks_fire_on_every_layer(subject):
    silent = subject.layers()
    for name, layer in subject.layers().items():
        layer.register_forward_hook(lambda *_, name=name: silent.pop(name, None) and None)
    subject().backward()
    assert not silent
    assert not [name for name, parameter in subject.named_parameters() if parameter.grad is None]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, nn.utils.weight_norm], ids=["new", "old"])
def test_weight_norm_is_obeyed(subject, weight_norm):
    plain = copy.deepcopy(subject)
    with torch.no_grad():
        for layer in plain.weighted_layers():
            layer.weight *= 1.5
    for layer in subject.weighted_layers():
        weight_norm(layer, dim=None)
        (norm,) = (p for name, p in layer.named_parameters() if name.endswith(("weight_g", "original0")))
        norm.data *= 1.5
    close(subject(), plain(), rtol=1e-4, atol=1e-4)


def test_pruning_is_obeyed_step_after_step(subject):
    plain = copy.deepcopy(subject)
    for layer, plain_layer in zip(subject.weighted_layers(), plain.weighted_layers(), strict=True):
        prune.random_unstructured(layer, "weight", amount=0.3)
        layer.weight_orig.data *= 1.5  # as an update would, after the pruned weight was last worked out
        plain_layer.weight.data *= 1.5 * layer.weight_mask
    for _ in range(2):
        loss = subject()
        close(loss, plain())
        loss.backward()
    assert not any(layer.weight_orig.grad[layer.weight_mask == 0].any() for layer in subject.weighted_layers())


def test_a_frozen_layer_stays_frozen(subject):
    frozen = [layer for layer in subject.modules() if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.Dropout))]
    for layer in frozen:
        layer.eval()
    before = modes(subject), copy.deepcopy([layer.state_dict() for layer in frozen])
    subject().backward()
    close((modes(subject), [layer.state_dict() for layer in frozen]), before, rtol=0, atol=0)


def test_autograd_grad_leaves_a_later_backward_right(subject):
    parameters = list(subject.parameters())
    loss = subject()
    for parameter in parameters[:: len(parameters) // 4 or 1]:  # each asks for only part of the graph
        torch.autograd.grad(loss, parameter, retain_graph=True)
    loss.backward(retain_graph=True)
    close([parameter.grad for parameter in parameters], list(torch.autograd.grad(loss, parameters)))


def test_torch_func_gives_the_same_gradients(subject):
    subject.eval()  # torch.func refuses updates to buffers, such as a batch norm's
    parameters = dict(subject.named_parameters())
    gradients = torch.func.grad(lambda values: torch.func.functional_call(subject, values, ()))(parameters)
    subject().backward()
    close(gradients, {name: parameter.grad for name, parameter in parameters.items()}, rtol=1e-3, atol=1e-4)


def test_in_double_precision_first_and_second_derivatives_match_finite_differences(subject):
    subject.double().eval()
    start = nn.utils.parameters_to_vector(subject.parameters()).detach()
    direction, step = torch.randn_like(start), 1e-7
    if not subject.row.exact:  # move only the parameters whose gradient is a true one: those made last
        direction[: -sum(p.numel() for p in list(subject.model.children())[-1].parameters())] = 0

    def slope(shift):
        nn.utils.vector_to_parameters(start + shift * direction, subject.parameters())
        with sdpa_kernel(SDPBackend.MATH):  # torch's fused attention has no second derivative
            loss = subject()
        assert loss.dtype == torch.float64
        gradients = torch.autograd.grad(loss, list(subject.parameters()), create_graph=True)
        return loss, torch.cat([gradient.flatten() for gradient in gradients]) @ direction

    (low, low_slope), (high, high_slope), (_, middle_slope) = slope(-step), slope(step), slope(0)
    second = torch.autograd.grad(middle_slope, list(subject.parameters()), materialize_grads=True)
    curvature = torch.cat([gradient.flatten() for gradient in second]) @ direction
    close(middle_slope, (high - low) / (2 * step), rtol=1e-4, atol=1e-6)
    close(curvature, (high_slope - low_slope) / (2 * step), rtol=1e-4, atol=1e-6)


def test_it_trains_and_runs_in_double_precision(subject):
    subject.double()().backward()
    assert all(parameter.grad.dtype == torch.float64 for parameter in subject.parameters())
    if subject.row.use:
        assert subject.run(subject.row.use)[0].dtype == torch.float64


def test_a_copy_is_independent_and_an_average_of_weights_is_the_model(subject):
    twin = copy.deepcopy(subject)
    subject().backward()
    assert all(parameter.grad is None for parameter in twin.parameters())

    # A moving average starts as an untrained model, never sees a batch, and can follow only the floats.
    twin.model = subject.row.build()
    floats = {name: tensor for name, tensor in subject.state_dict().items() if tensor.is_floating_point()}
    twin.load_state_dict(floats, strict=False)
    close(twin.eval()(), subject.eval()())
    if subject.row.use:
        close(twin.run(twin.row.use), subject.run(subject.row.use))


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.use])
def test_using_a_model_in_training_mode_changes_nothing(name):
    subject = Subject(ROWS[name])
    subject()
    list(subject.modules())[-1].eval()  # a layer that its owner has frozen
    before = modes(subject), copy.deepcopy(subject.state_dict())
    in_training = subject.run(subject.row.use)
    close((modes(subject), subject.state_dict()), before, rtol=0, atol=0)
    close(in_training, subject.eval().run(subject.row.use), rtol=0, atol=0)
