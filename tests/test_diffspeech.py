import math

import pytest
import torch
import torch.nn.functional as F
from test_tacotron import with_upstreams_weights

from minispeech.models import diffspeech
from minispeech.models.diffspeech import DiffNet, DiffSpeech, FastSpeech

close = torch.testing.assert_close
MIXERS = pytest.mark.parametrize("mixer", ["attention", "conv"])
SIZES = dict(n_symbols=9, n_speakers=2, n_mels=16, width=8, hidden_width=8, predictor_width=8, pitch_dilation=2)
SIZES |= dict(dropout=0, predictor_dropout=0)
UPSTREAM_NAMES = [
    ("^input_projection", "input"),
    ("^mlp", "step"),
    ("^residual_layers", "layers"),
    ("dilated_conv", "conv"),
    ("diffusion_projection", "step"),
    ("conditioner_projection", "condition"),
    ("output_projection", "out"),
    ("skip_projection", "skip"),
]


def tiny(mixer="conv", **changes):
    model = DiffSpeech(**SIZES | dict(mixer=mixer, denoiser_width=8, denoiser_layers=2, shallow_steps=5) | changes)
    torch.nn.init.normal_(model.denoiser.out.weight)
    return model


def one_sentence():
    """Tokens, their length, a mel, its length, F0 with an unvoiced start, and a speaker."""
    f0_hz = torch.tensor([[0.0, 0, 0, 75, 100, 150, 200, 300, 300]])
    tokens, speakers = torch.tensor([[1, 4, 2]]), torch.tensor([0])
    return tokens, torch.tensor([3]), torch.randn(1, 9, 16), torch.tensor([9]), f0_hz, speakers


def watch(**modules):
    """A dict that will hold each module's latest (inputs, output) under its name."""
    seen = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, inputs, output, name=name: seen.update({name: (inputs, output)}))
    return seen


def test_diffspeech_is_fastspeech_and_then_a_denoiser():
    first = [name for name, _ in FastSpeech(**SIZES, mixer="conv").named_parameters()]
    both = [name for name, _ in tiny().named_parameters()]
    assert both[: len(first)] == first
    assert {name.split(".")[0] for name in both[len(first) :]} == {"denoiser"}


@MIXERS
def test_fastspeechs_losses_match_their_formulas(mixer):
    model, batch = FastSpeech(**SIZES, mixer=mixer), one_sentence()
    model.mel_mean.normal_()
    model.mel_std.uniform_(1, 2)
    seen = watch(mel=model.to_mel, duration=model.duration, pitch=model.pitch)
    losses, speech = model(*batch)

    mel, f0_hz, durations = batch[2][0], batch[4][0], speech.path[0].bincount()
    predicted = F.softplus(seen["duration"][1].flatten() + 3)
    octaves, voiced = seen["pitch"][1][0, :, 0], seen["pitch"][1][0, :, 1].sigmoid()
    assert list(losses) == ["mel", "aligner", "duration", "length", "pitch", "voicing"]
    close(losses["mel"], (seen["mel"][1][0] - (mel - model.mel_mean) / model.mel_std).abs().mean())
    close(losses["duration"], 0.1 * ((1 + predicted) / (1 + durations)).log().square().mean())
    close(losses["length"], ((1 + predicted.sum()) / (1 + 9)).log().square())
    close(losses["pitch"], (150 * 2 ** octaves[3:] / f0_hz[3:]).log2().abs().mean())
    close(losses["voicing"], -0.3 * torch.cat([1 - voiced[:3], voiced[3:]]).log().mean())


def test_a_space_at_which_the_speaker_paused_is_read_as_a_comma():
    model = FastSpeech(**SIZES)
    space, comma = 3, 4
    tokens, durations = torch.tensor([[5, space, 6, space, 7]]), torch.tensor([12, 2, 3, 12, 3])
    model.aligner.forward = lambda *_: (torch.repeat_interleave(durations)[None], torch.zeros(()))
    seen = watch(symbols=model.symbols)
    frames = torch.randn(1, 32, 16), torch.tensor([32]), torch.zeros(1, 32)
    model(tokens, torch.tensor([5]), *frames, torch.tensor([0]), (space, comma))
    assert seen["symbols"][0][0].tolist() == [[5, space, 6, comma, 7]]


@MIXERS
def test_padding_changes_no_loss_or_output(mixer):
    model = tiny(mixer)
    model.pitch_std.fill_(0.2)
    tokens, mels, f0_hz = torch.randint(1, 9, (2, 9)), torch.randn(2, 24, 16), 100 * torch.rand(2, 24)
    token_lengths, mel_lengths, speakers = torch.tensor([[6, 4], [18, 12], [0, 1]])
    tight, padded = (
        model(tokens[:, :n], token_lengths, mels[:, :t], mel_lengths, f0_hz[:, :t], speakers, diffusion=False)[0]
        for n, t in ((6, 18), (9, 24))
    )
    close(tight, padded, atol=1e-4, rtol=1e-4)
    together = model.eval().generate(tokens, token_lengths, speakers, rise=1)
    alone = model.generate(tokens[1:, :4], token_lengths[1:], speakers[1:], rise=1)
    close(together.mels[1, : together.mel_lengths[1]], alone.mels[0], atol=1e-3, rtol=1e-3)


@MIXERS
@pytest.mark.parametrize("diffusion", [False, True])
def test_it_trains_in_mixed_precision(mixer, diffusion):
    model, batch = tiny(mixer), one_sentence()
    with torch.autocast("cpu", torch.bfloat16):
        losses, _ = model(*batch, diffusion=diffusion)
    sum(losses.values()).backward()
    close(losses["mel"], model(*batch)[0]["mel"], atol=0.05, rtol=0)


def test_the_mel_is_made_for_the_pitch_that_is_given_with_it():
    model = FastSpeech(**SIZES, mixer="conv")
    torch.nn.init.zeros_(model.pitch.out.bias)
    seen = watch(pitch=model.pitch, table=model.pitches)
    speech = model.generate(torch.randint(1, 9, (2, 8)), torch.tensor([8, 3]), torch.tensor([0, 1]), semitones=12)

    octaves, voicing = seen["pitch"][1].unbind(2)
    real = torch.arange(speech.mels.shape[1]) < speech.mel_lengths[:, None]
    assert speech.f0_hz.any()
    close(speech.f0_hz, 300 * 2**octaves * (voicing > 0) * real)
    close(seen["table"][0][0], diffspeech.pitch_bins(speech.f0_hz))


@pytest.mark.parametrize("speaker_std, widening", [(0, 1), (0.05, 1), (0.15, 1.5), (0.9, 2)])
def test_a_tune_is_widened_to_the_speakers_range_round_its_own_mean(speaker_std, widening):
    tune = torch.tensor([[0.1, -0.1, 9, 0.1, -0.1]])
    voiced = tune < 9
    result = diffspeech.intonation(0.3 + tune, voiced.float(), torch.tensor([[speaker_std]]), rise=0)
    close(result[voiced], 0.3 + widening * tune[voiced], atol=1e-4, rtol=0)


def test_a_question_rises_over_its_last_voiced_frames_only():
    falling = torch.linspace(0.3, -0.3, 60).repeat(2, 1)
    voiced = (torch.arange(60) < 50).float().repeat(2, 1)
    statement, question = diffspeech.intonation(falling, voiced, torch.tensor(0.1), torch.tensor([[0], [1]]))
    close(statement, falling[0])
    close(question[:30], statement[:30])
    assert (question[33:50].diff() > 0).all() and question[49] == pytest.approx(statement[:50].mean() + 0.5)


def test_diffnet_gives_upstreams_outputs(shared):
    model = DiffNet(5, 6, 8, layers=3, dilation_cycle=2)
    model, v = with_upstreams_weights(model, shared / "upstream/vectors/diffnet.npz", UPSTREAM_NAMES)
    close(model(v["noisy_mel"].mT, v["step"], v["condition"].mT, torch.ones(())).mT, v["noise"], atol=1e-4, rtol=0)


def test_a_gated_layer_follows_its_formula():
    layer = diffspeech.GatedLayer(4, 3, dilation=2)
    x, step, condition = torch.randn(1, 7, 4), torch.randn(1, 1, 4), torch.randn(1, 7, 3)
    outputs = layer(x, step, condition, torch.ones(()))
    y = F.pad(x[0] + layer.step(step[0]), (0, 0, 2, 2))
    for t in range(7):
        z = sum(layer.conv.weight[..., tap] @ y[t + 2 * tap] for tap in range(3)) + layer.conv.bias
        z = z + layer.condition(condition[0, t])
        out = layer.out(z[:4].sigmoid() * z[4:].tanh())
        close([each[0, t] for each in outputs], [(x[0, t] + out[:4]) / math.sqrt(2), out[4:]])


def test_the_diffusion_stage_trains_only_the_denoiser_on_the_error_in_the_noise():
    model, batch = tiny("attention"), one_sentence()
    seen = watch(denoiser=model.denoiser)
    losses, _ = model(*batch)
    sum(losses.values()).backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"denoiser"}
    assert model.training

    (x_t, t, *_), predicted = seen["denoiser"]
    alpha_bar = math.prod(1 - (1e-4 + (0.06 - 1e-4) * step / 99) for step in range(int(t) + 1))
    x_0 = batch[2] / 6  # the default range is ±6
    eps = (x_t - math.sqrt(alpha_bar) * x_0) / math.sqrt(1 - alpha_bar)
    assert 0.8 < eps.std() < 1.2
    close(losses["diffusion"], (predicted - eps).abs().mean(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("sampling_steps", [None, 20])
def test_samplers_draw_from_the_distribution_of_an_exact_denoiser(sampling_steps):
    model = tiny(residual_std=0.2, shallow_steps=50).eval()
    model.denoiser.forward = lambda x, *_: 0 * x  # what is left is exact for mels that are N(smooth, 0.2²)
    inputs = torch.randint(1, 9, (1, 200)), torch.tensor([200]), torch.tensor([0])
    drawn, smooth = (model.generate(*inputs, sampling_steps=steps).mels for steps in (sampling_steps, 0))
    detail = (drawn - smooth) / 6
    assert abs(detail.mean()) < 0.01 and 0.16 < detail.std() < 0.21


def test_guidance_multiplies_what_the_denoiser_adds():
    model = tiny(residual_std=0.2, temperature=0.0, sampling_steps=1)
    model.denoiser.forward = lambda x, *_: torch.full_like(x, 0.1)
    inputs = torch.randint(1, 9, (1, 20)), torch.tensor([20]), torch.tensor([0])
    smooth, plain = (model.generate(*inputs, sampling_steps=steps).mels for steps in (0, None))
    model.guidance = 2.0
    assert (plain - smooth).abs().min() > 0.01
    close(model.generate(*inputs).mels - smooth, 3 * (plain - smooth), atol=1e-4, rtol=0)


def test_diffusion_starts_with_the_denoisers_first_update():
    model, batch = tiny(), one_sentence()
    torch.nn.init.zeros_(model.denoiser.out.weight)
    tokens, token_lengths, *_, speakers = batch
    optimizer = torch.optim.AdamW(model.parameters())
    for diffusion in (False, True):
        sum(model(*batch, diffusion=diffusion)[0].values()).backward()
        optimizer.step()
        mels = [model.generate(tokens, token_lengths, speakers, sampling_steps=steps).mels for steps in (None, 0)]
        assert torch.equal(*mels) != diffusion
