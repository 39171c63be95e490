import math

import pytest
import torch
import torch.nn.functional as F
from test_models import tiny_tts

from minispeech.models import diffspeech

close = torch.testing.assert_close


@pytest.mark.parametrize("sampling_steps", [None, 20])
def test_samplers_draw_from_the_distribution_of_an_exact_denoiser(sampling_steps):
    model = diffspeech.DiffSpeech(
        **diffspeech.PRESETS["small"] | dict(residual_std=0.2, shallow_steps=50, denoiser_width=8, temperature=1.0)
    )
    torch.nn.init.zeros_(model.denoiser.out.bias)  # what is left is exact for mels that are N(smooth, 0.2²)
    smooth = torch.full((1, 200, 80), 0.1)
    with torch.no_grad():
        drawn = model._sample(smooth, smooth, torch.ones(1, 200, 1), sampling_steps, seed=0)
    assert abs(drawn.mean() - 0.1) < 0.01 and 0.16 < drawn.std() < 0.21


def test_the_diffusion_stage_trains_only_the_denoiser():
    model = tiny_tts("conv")
    batch = (
        torch.ones(1, 3).long(),
        torch.tensor([3]),
        torch.randn(1, 9, 16),
        torch.tensor([9]),
        torch.zeros(1, 9),
        torch.tensor([0]),
    )
    sum(model.losses(*batch, "diffusion")[0].values()).backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"denoiser"}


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


@pytest.mark.parametrize("kind", ["attention", "conv"])
def test_the_auxiliary_losses_match_their_formulas(kind):
    model, batch = tiny_tts(kind), one_sentence()
    model.mel_mean.normal_()
    model.mel_std.uniform_(1, 2)
    seen = watch(mel=model.auxiliary.to_mel, duration=model.auxiliary.duration, pitch=model.auxiliary.pitch)
    losses, alignment = model.losses(*batch, "auxiliary")

    mel, f0_hz, durations = batch[2][0], batch[4][0], alignment[0].sum(0)
    predicted = F.softplus(seen["duration"][1].flatten() + 3)
    octaves, voiced = seen["pitch"][1][0, :, 0], seen["pitch"][1][0, :, 1].sigmoid()
    assert list(losses) == ["mel", "aligner", "duration", "length", "pitch", "voicing"]
    close(losses["mel"], (seen["mel"][1][0] - (mel - model.mel_mean) / model.mel_std).abs().mean())
    close(losses["duration"], 0.1 * ((1 + predicted) / (1 + durations)).log().square().mean())
    close(losses["length"], ((1 + predicted.sum()) / (1 + 9)).log().square())
    close(losses["pitch"], (150 * 2 ** octaves[3:] / f0_hz[3:]).log2().abs().mean())
    close(losses["voicing"], -0.3 * torch.cat([1 - voiced[:3], voiced[3:]]).log().mean())


def test_the_diffusion_loss_is_the_error_in_the_noise_that_was_added():
    model, batch = tiny_tts("attention"), one_sentence()
    seen = watch(denoiser=model.denoiser)
    losses, _ = model.losses(*batch, "diffusion")

    (x_t, t, *_), predicted = seen["denoiser"]
    alpha_bar = math.prod(1 - (1e-4 + (0.06 - 1e-4) * step / 99) for step in range(int(t) + 1))
    x_0 = batch[2].mT / 6  # the default range is ±6
    eps = (x_t - math.sqrt(alpha_bar) * x_0) / math.sqrt(1 - alpha_bar)
    assert list(losses) == ["diffusion"] and 0.8 < eps.std() < 1.2
    close(losses["diffusion"], (predicted - eps).abs().mean(), atol=1e-3, rtol=0)


def test_a_mistyped_stage_is_refused():
    with pytest.raises(ValueError, match="not 'difusion'"):
        tiny_tts("conv").losses(*one_sentence(), "difusion")


def test_diffusion_starts_with_the_denoisers_first_update_and_checkpoints_say_so():
    def build():
        return diffspeech.DiffSpeech(9, 2, 16, "conv", 8, 8, denoiser_width=8, denoiser_layers=1, shallow_steps=3)

    def diffuses(model):
        mels = [model.generate(tokens, token_lengths, speakers, sampling_steps=steps)[0] for steps in (None, 0)]
        assert model.state_dict()["denoiser_trained"] == (not torch.equal(*mels))
        return not torch.equal(*mels)

    model, batch = build(), one_sentence()
    tokens, token_lengths, *_, speakers = batch
    optimizer = torch.optim.AdamW(model.parameters())
    for stage, expected in (("auxiliary", False), ("diffusion", True)):
        sum(model.losses(*batch, stage)[0].values()).backward()
        assert not diffuses(model)
        optimizer.step()
        assert diffuses(model) == expected

    flagged = build()  # a checkpoint's word is taken, whatever its weights
    flagged.load_state_dict(dict(denoiser_trained=torch.tensor(1)), strict=False)
    assert diffuses(flagged)


def test_synthesize_adds_the_pitch_that_the_mels_were_made_for():
    model = tiny_tts("conv")
    inputs = torch.randint(1, 9, (2, 8)), torch.tensor([8, 3]), torch.tensor([0, 1])
    torch.nn.init.normal_(model.auxiliary.pitch.out.weight, std=0.3)
    seen = watch(pitch=model.auxiliary.pitch, table=model.auxiliary.pitches)
    result = model.synthesize(*inputs, seed=1, speed=0.8, semitones=12)

    octaves, voicing = seen["pitch"][1].unbind(2)
    real = torch.arange(result.mels.shape[1]) < result.mel_lengths[:, None]
    assert 0 < (voicing[real] > 0).float().mean() < 1
    close(result.f0_hz, 300 * 2**octaves * (voicing > 0) * real)
    close(seen["table"][0][0], diffspeech.pitch_bins(result.f0_hz))
    close(result[:3], model.generate(*inputs, seed=1, speed=0.8, semitones=12), rtol=0, atol=0)
