"""DiffSpeech: a FastSpeech 2 model draws a smooth mel, and shallow diffusion adds the detail.

The auxiliary model encodes the text, predicts each token's duration and each frame's pitch, and decodes all frames
at once. Trained by an L1 loss, its mel is too smooth. But with enough noise added it cannot be told from a real mel
with as much noise, so a denoiser that was trained on real mels can start from there, at the shallow step k, and not
from pure noise. The two parts train in turn: the stages "auxiliary" and "diffusion".

The model is from Liu et al. 2022, "DiffSinger: Singing Voice Synthesis via Shallow Diffusion Mechanism", laid out as
in NATSpeech. Bare section and equation numbers are that paper's. The others:
  [FS2]  Ren et al. 2021, "FastSpeech 2: Fast and High-Quality End-to-End Text to Speech"
  [DDIM] Song, Meng and Ermon 2021, "Denoising Diffusion Implicit Models"

Departures from the papers, as in NATSpeech:
- k is a setting, with no boundary predictor (section 3.3), and the noise's error is L1, not squared.
- There is no energy predictor.
Departures from NATSpeech:
- Durations come from monotonic alignment search (Kim et al. 2020), not from a forced aligner. There is no
  word-duration loss. In synthesis every token gets a frame or more, and it is their running sum that is rounded.
- Each frame is told where in its token it lies, and how long that token is.
- Log F0 is predicted directly, not as wavelets. Voicing weighs 0.3, not 1, and unvoiced frames have their own bin.
- Token embeddings are not multiplied by √width, and the encoder's positions have a learnt scale, as the decoder's do.
- The speaker's embedding is added before the encoder as well as after it.
- The auxiliary model's mels are standardised, dropout reaches its attention blocks, and every loss is masked.
Options, all but the last of which the `small` preset uses:
- `mixer="conv"` puts depthwise convolutions in place of self-attention. See `ConvStack`.
- `residual_std` has DiffNet only correct a linear guess of the noise, so it is useful at once. Its condition is
  then the smooth mel, in place of the text and pitch. See `corrected_guess`.
- `symbol_dropout` hides whole symbols in training, and `temperature` scales the noise of synthesis.
- `sampling_steps` takes fewer steps, by DDIM.

Axes: B batch, N tokens, T frames, M mels, W width. Token 0 is padding, and masks are (B, length, 1). F0 is in Hz, 0
where unvoiced. Diffusion steps count from 0, where the paper's count from 1.

>>> model = DiffSpeech(n_symbols=30, n_speakers=2, **PRESETS["small"])
>>> tokens, token_lengths, speakers = torch.randint(1, 30, (2, 9)), torch.tensor([9, 7]), torch.tensor([0, 1])
>>> mels, mel_lengths, f0 = torch.randn(2, 40, 80), torch.tensor([40, 31]), torch.full((2, 40), 120.0)
>>> for stage in ("auxiliary", "diffusion"):
...     losses, alignment = model(tokens, token_lengths, mels, mel_lengths, f0, speakers, stage)
...     sum(losses.values()).backward()
>>> mels, mel_lengths, alignment = model.generate(tokens, token_lengths, speakers, sampling_steps=4)
>>> mels.shape[-1]
80
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["BLOCKS", "PRESETS", "DiffNet", "DiffSpeech", "Synthesis"]

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(
        mixer="conv",
        width=160,
        hidden_width=384,
        encoder_layers=6,
        decoder_layers=5,
        predictor_width=64,
        pitch_layers=2,
        dropout=0.2,
        predictor_dropout=0.1,
        encoder_kernel=3,
        symbol_dropout=0.03,
        denoiser_width=128,
        denoiser_layers=4,
        dilation_cycle=2,
        shallow_steps=20,  # ᾱ is 0.89 there
        residual_std=0.12,
        temperature=0.8,
    ),
    "paper": {},
}

STAGES = ("auxiliary", "diffusion", "both")
# The variance schedule β is linear between these. Checkpoints do not hold it, so a change spoils the older ones.
FIRST_BETA = 1e-4
LAST_BETA = 0.06

DURATION_WEIGHT = 0.1  # of that loss; those not named here weigh 1
VOICING_WEIGHT = 0.3
PREDICTOR_GRADIENT = 0.1  # the share of a predictor's gradient that reaches the encoder
FIRST_DURATION = 3  # about the frames that an untrained model gives a token

REFERENCE_HZ = 150  # pitch is predicted in octaves above this
PITCH_BINS = 256  # bin 0 is unvoiced, and the rest are even on the mel scale
LOWEST_HZ = 50
HIGHEST_HZ = 900


class Synthesis(NamedTuple):
    """What `DiffSpeech.synthesize` gives."""

    mels: Tensor  # (B, T, M)
    mel_lengths: Tensor  # (B,)
    alignment: Tensor  # (B, T, N): 1 at each frame's token
    f0_hz: Tensor  # (B, T): the pitch that the mels were made for; 0 where unvoiced, and on padding


class Draft(NamedTuple):
    """What the auxiliary model gives."""

    mels: Tensor  # (B, T, M): the smooth mel, standardised; M̃ in the paper
    condition: Tensor  # (B, T, W): text and pitch for each frame; E_m in the paper
    path: Tensor  # (B, T): each frame's token
    f0_hz: Tensor  # (B, T)
    mel_lengths: Tensor  # (B,)


# ---- The paper's method: shallow diffusion ----


class DiffSpeech(nn.Module):
    """Tokens to mels. The defaults are NATSpeech's sizes. Set the four `mel_*` buffers from the corpus."""

    mel_mean: Tensor
    mel_std: Tensor
    mel_min: Tensor
    mel_max: Tensor
    alpha_bar: Tensor  # (diffusion_steps,): ᾱ_t, the share of the signal's power that is left at step t
    denoiser_trained: Tensor

    def __init__(
        self,
        n_symbols: int = 80,
        n_speakers: int = 1,
        n_mels: int = 80,
        mixer: str = "attention",
        width: int = 256,
        hidden_width: int = 1024,
        encoder_layers: int = 4,
        decoder_layers: int = 4,
        predictor_width: int = 256,
        pitch_layers: int = 5,
        dropout: float = 0.1,
        predictor_dropout: float = 0.5,
        encoder_kernel: int = 7,  # tokens, with the conv mixer
        symbol_dropout: float = 0.0,  # the share of whole symbols hidden from the encoder in training
        denoiser_width: int = 256,
        denoiser_layers: int = 20,
        dilation_cycle: int = 1,
        diffusion_steps: int = 100,
        shallow_steps: int = 71,  # k: synthesis noises the auxiliary mel this far, to ᾱ = 0.22
        residual_std: float = 0.0,  # how far real mels lie from auxiliary ones, with mels scaled to ±1; 0 is off
        temperature: float = 1.0,  # scales the noise that synthesis draws
    ) -> None:
        super().__init__()
        if mixer not in ("attention", "conv") or not 1 <= shallow_steps <= diffusion_steps:
            raise ValueError("mixer must be 'attention' or 'conv', and shallow_steps from 1 to diffusion_steps")
        if width % 2 or denoiser_width % 2 or encoder_kernel % 2 == 0 or min(pitch_layers, denoiser_layers) < 1:
            raise ValueError("widths must be even, encoder_kernel odd, and pitch_layers and denoiser_layers at least 1")
        self.shallow_steps = shallow_steps
        self.residual_std = residual_std
        self.temperature = temperature
        self.auxiliary = FastSpeech(
            n_symbols=n_symbols,
            n_speakers=n_speakers,
            n_mels=n_mels,
            mixer=mixer,
            width=width,
            hidden_width=hidden_width,
            encoder_layers=encoder_layers,
            decoder_layers=decoder_layers,
            predictor_width=predictor_width,
            pitch_layers=pitch_layers,
            dropout=dropout,
            predictor_dropout=predictor_dropout,
            encoder_kernel=encoder_kernel,
            symbol_dropout=symbol_dropout,
        )
        self.denoiser = DiffNet(
            n_mels=n_mels,
            condition_width=n_mels if residual_std else width,
            width=denoiser_width,
            layers=denoiser_layers,
            dilation_cycle=dilation_cycle,
        )
        self.register_buffer("mel_mean", torch.zeros(n_mels))
        self.register_buffer("mel_std", torch.ones(n_mels))
        self.register_buffer("mel_min", torch.full((n_mels,), -6.0))
        self.register_buffer("mel_max", torch.full((n_mels,), 6.0))
        beta = torch.linspace(FIRST_BETA, LAST_BETA, diffusion_steps)
        self.register_buffer("alpha_bar", (1 - beta).cumprod(0), persistent=False)
        self.register_buffer("denoiser_trained", torch.tensor(0))  # as a loaded checkpoint said; see `can_denoise`
        self.register_state_dict_post_hook(record_denoiser_trained)

    def forward(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        mels: Tensor,
        mel_lengths: Tensor,
        f0_hz: Tensor,
        speakers: Tensor,
        stage: str = "both",
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The terms to add up in `stage` ("auxiliary", "diffusion" or "both"), by name, and the alignment (B, T, N).

        Tokens are (B, N), mels (B, T, M) and F0 (B, T). Every item needs at least a frame for each token. In the
        diffusion stage the auxiliary model is frozen: it runs as in evaluation, and gets no gradient.
        """
        if stage not in STAGES:
            raise ValueError(f"stage must be 'auxiliary', 'diffusion' or 'both', not {stage!r}")
        target = (mels - self.mel_mean) / self.mel_std
        if stage == "diffusion":
            with torch.no_grad(), evaluating(self.auxiliary):
                draft, _ = self.auxiliary(tokens, token_lengths, target, mel_lengths, f0_hz, speakers)
            losses = {}
        else:
            draft, losses = self.auxiliary(tokens, token_lengths, target, mel_lengths, f0_hz, speakers)
        if stage != "auxiliary":
            losses["diffusion"] = self._diffusion_loss(mels, draft)
        return losses, F.one_hot(draft.path, tokens.shape[1]).to(target.dtype)

    def losses(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        mels: Tensor,
        mel_lengths: Tensor,
        f0_hz: Tensor,
        speakers: Tensor,
        stage: str = "both",
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The same as calling the model, under the name that `Tacotron2` uses."""
        return self(tokens, token_lengths, mels, mel_lengths, f0_hz, speakers, stage)

    def _diffusion_loss(self, mels: Tensor, draft: Draft) -> Tensor:
        """Algorithm 1: add noise to each real mel up to a random shallow step, and have the denoiser name the noise."""
        x_0 = self._to_unit_range(mels)
        t = torch.randint(self.shallow_steps, (len(mels),), device=mels.device)
        eps = torch.randn_like(mels)
        alpha_bar = self.alpha_bar[t][:, None, None]
        x_t = alpha_bar.sqrt() * x_0 + (1 - alpha_bar).sqrt() * eps  # eq. 1

        mask = length_mask(draft.mel_lengths, mels.shape[1])
        smooth = self._to_unit_range(draft.mels.detach() * self.mel_std + self.mel_mean)
        predicted_eps = self._predict_noise(x_t, t, smooth, draft.condition.detach(), mask)
        return masked_mean((predicted_eps - eps).abs(), mask)  # eq. 6, with L1

    def _predict_noise(self, x_t: Tensor, t: Tensor, smooth: Tensor, condition: Tensor, mask: Tensor) -> Tensor:
        """ε_θ (B, T, M), for x_t (B, T, M) at the steps t (B,). `smooth` is the auxiliary mel in the unit range."""
        if self.residual_std:
            return corrected_guess(self.denoiser, x_t, t, smooth, mask, self.alpha_bar[t], self.residual_std)
        return self.denoiser(x_t.mT, t, condition.mT, mask).mT.to(x_t.dtype)

    def generate(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        speakers: Tensor,
        seed: int = 0,
        speed: float = 1.0,
        semitones: float = 0.0,
        sampling_steps: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`synthesize` without the pitch: mels (B, T, M), their lengths, and the alignment (B, T, N)."""
        result = self.synthesize(
            tokens, token_lengths, speakers, seed=seed, speed=speed, semitones=semitones, sampling_steps=sampling_steps
        )
        return result.mels, result.mel_lengths, result.alignment

    @torch.no_grad()
    def synthesize(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        speakers: Tensor,
        seed: int = 0,
        speed: float = 1.0,
        semitones: float = 0.0,
        sampling_steps: int | None = None,
    ) -> Synthesis:
        """Speak tokens (B, N), `speed` times as fast and `semitones` higher. In either mode it runs as in evaluation.

        Diffusion takes all k steps, or `sampling_steps` of DDIM. With `sampling_steps` 0, or while the denoiser has
        had no update, the mels are the auxiliary model's.
        """
        with evaluating(self):
            draft = self.auxiliary.speak(tokens, token_lengths, speakers, speed=speed, semitones=semitones)
            mels = draft.mels * self.mel_std + self.mel_mean
            if sampling_steps != 0 and can_denoise(self):
                mask = length_mask(draft.mel_lengths, mels.shape[1])
                x_0 = self._sample(self._to_unit_range(mels), draft.condition, mask, sampling_steps, seed)
                mels = self._from_unit_range(x_0)
        alignment = F.one_hot(draft.path, tokens.shape[1]).to(mels.dtype)
        return Synthesis(mels, draft.mel_lengths, alignment, draft.f0_hz)

    def _sample(self, smooth: Tensor, condition: Tensor, mask: Tensor, sampling_steps: int | None, seed: int) -> Tensor:
        """Algorithm 2: noise the auxiliary mel (B, T, M) up to the shallow step, and denoise it from there."""
        k = self.shallow_steps
        n_steps = min(sampling_steps or k, k)
        steps = [round(k * left / n_steps) - 1 for left in range(n_steps, -1, -1)]  # from k - 1 down to -1
        alpha_bars = self.alpha_bar.tolist() + [1.0]  # so step -1 is the clean mel

        def noise(index: int) -> Tensor:
            return self.temperature * seeded_noise(smooth, seed=seed * len(alpha_bars) + index)

        alpha_bar = alpha_bars[k - 1]
        x = math.sqrt(alpha_bar) * smooth + math.sqrt(1 - alpha_bar) * noise(k)  # eq. 1
        for t, t_prev in itertools.pairwise(steps):
            alpha_bar = alpha_bars[t]
            alpha_bar_prev = alpha_bars[t_prev]
            eps = self._predict_noise(x, torch.full((len(x),), t, device=x.device), smooth, condition, mask)
            x_0 = (x - math.sqrt(1 - alpha_bar) * eps) / math.sqrt(alpha_bar)  # eq. 1, solved for x_0
            x_0 = x_0.clamp(-1, 1)
            eps = (x - math.sqrt(alpha_bar) * x_0) / math.sqrt(1 - alpha_bar)  # the noise that the clipped x_0 implies

            # [DDIM] eq. 12. With the posterior's variance (its eq. 16) this is the paper's step; with none, DDIM's.
            beta = 1 - alpha_bar / alpha_bar_prev
            variance = 0.0 if sampling_steps else beta * (1 - alpha_bar_prev) / (1 - alpha_bar)
            direction = math.sqrt(max(1 - alpha_bar_prev - variance, 0)) * eps
            x = math.sqrt(alpha_bar_prev) * x_0 + direction + math.sqrt(variance) * noise(t)
        return x

    def _to_unit_range(self, mels: Tensor) -> Tensor:
        """Diffusion works on mels whose bins each run from -1 to 1."""
        span = (self.mel_max - self.mel_min).clamp(min=1e-3)  # a bin may be constant
        return 2 * (mels - self.mel_min) / span - 1

    def _from_unit_range(self, x: Tensor) -> Tensor:
        return self.mel_min + (x + 1) / 2 * (self.mel_max - self.mel_min)


class DiffNet(nn.Module):
    """The denoiser ε_θ of section 3.4: a non-causal WaveNet."""

    def __init__(
        self, n_mels: int = 80, condition_width: int = 256, width: int = 256, layers: int = 20, dilation_cycle: int = 1
    ) -> None:
        super().__init__()
        self.input = Conv(n_mels, width)
        self.skip = Conv(width, width)
        self.out = Conv(width, n_mels)
        self.step = nn.Sequential(nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width))
        self.layers = nn.ModuleList()
        for index in range(layers):
            self.layers.append(GatedLayer(width, condition_width, dilation=2 ** (index % dilation_cycle)))
        for module in self.modules():
            if isinstance(module, Conv):
                nn.init.kaiming_normal_(module.weight)
        nn.init.zeros_(self.out.weight)

    def forward(self, noisy_mel: Tensor, step: Tensor, condition: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, M, T), (B,), (B, condition_width, T) -> the noise (B, M, T). `mask` (B, T, 1) is false on padding."""
        x = self.input(noisy_mel.mT).relu()  # (B, T, width)
        step_embedding = self.step(sinusoids(step, x.shape[2]).to(x.dtype))[:, None]  # (B, 1, width): E_t
        if mask is None:
            mask = x.new_ones(())

        skips = torch.zeros_like(x)
        for layer in self.layers:
            x, skip = layer(x, step_embedding, condition.mT, mask)
            skips = skips + skip
        x = self.skip(skips / math.sqrt(len(self.layers))).relu()
        return self.out(x).mT


class GatedLayer(nn.Module):
    """One of the denoiser's residual blocks."""

    def __init__(self, width: int, condition_width: int, dilation: int) -> None:
        super().__init__()
        self.step = nn.Linear(width, width)
        self.conv = Conv(width, 2 * width, kernel=3, dilation=dilation)
        self.condition = Conv(condition_width, 2 * width)
        self.out = Conv(width, 2 * width)

    def forward(self, x: Tensor, step_embedding: Tensor, condition: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, width) -> the next layer's input and the skip connection, each of the same shape."""
        y = (x + self.step(step_embedding)) * mask
        y = self.conv(y) + self.condition(condition)  # (B, T, 2·width)
        gate, value = y.chunk(2, dim=2)
        residual, skip = self.out(gate.sigmoid() * value.tanh()).chunk(2, dim=2)
        return (x + residual) / math.sqrt(2), skip


# ---- The paper's method: the auxiliary model ----


class FastSpeech(nn.Module):
    """[FS2]: encode the tokens, repeat each for its duration, add the pitch, and decode. Its mels are standardised."""

    def __init__(
        self,
        n_symbols: int,
        n_speakers: int,
        n_mels: int,
        mixer: str,
        width: int,
        hidden_width: int,
        encoder_layers: int,
        decoder_layers: int,
        predictor_width: int,
        pitch_layers: int,
        dropout: float,
        predictor_dropout: float,
        encoder_kernel: int,
        symbol_dropout: float,
    ) -> None:
        super().__init__()
        self.symbols = nn.Embedding(n_symbols, width, padding_idx=0)
        self.speakers = nn.Embedding(n_speakers, width)
        self.encoder = (
            FFTStack(encoder_layers, width, hidden_width, dropout=dropout)
            if mixer == "attention"
            else ConvStack(encoder_layers, width, hidden_width, dropout=dropout, kernel=encoder_kernel)
        )
        self.symbol_dropout = nn.Dropout1d(symbol_dropout)
        self.aligner = Aligner(n_symbols)
        self.duration = Predictor(width, predictor_width, n_out=1, layers=2, kernel=3, dropout=predictor_dropout)
        self.pitch = Predictor(
            width, predictor_width, n_out=2, layers=pitch_layers, kernel=5, dropout=predictor_dropout
        )
        self.pitches = nn.Embedding(PITCH_BINS, width)
        self.place = nn.Linear(2, width)
        self.decoder = (
            FFTStack(decoder_layers, width, hidden_width, dropout=dropout)
            if mixer == "attention"
            else ConvStack(decoder_layers, width, hidden_width, dropout=0.0, kernel=7)  # only the encoder has dropout
        )
        self.to_mel = nn.Linear(width, n_mels)
        nn.init.normal_(self.pitches.weight, std=0.1)
        nn.init.normal_(self.speakers.weight, std=0.1)

    def forward(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        target: Tensor,
        mel_lengths: Tensor,
        f0_hz: Tensor,
        speakers: Tensor,
    ) -> tuple[Draft, dict[str, Tensor]]:
        """For training: the draft of `target` (B, T, M) with its true durations and pitch, and the losses."""
        token_mask = length_mask(token_lengths, tokens.shape[1])
        frame_mask = length_mask(mel_lengths, target.shape[1])
        states, predicted_durations = self.encode(tokens, token_mask, speakers)
        path, aligner_loss = self.aligner(tokens, token_lengths, target, mel_lengths)
        durations = path.new_zeros(tokens.shape).scatter_add(1, path, frame_mask[..., 0].long())  # (B, N)
        expanded, _ = self.expand(states, durations, target.shape[1])
        mels, condition = self.decode(expanded, f0_hz, frame_mask)

        # Durations are compared as log(1 + frames): each token's, and the whole sentence's.
        duration_error = predicted_durations.log1p() - durations.log1p()  # (B, N)
        length_error = predicted_durations.sum(1).log1p() - mel_lengths.log1p()  # (B,)

        # Pitch is compared in octaves, where there is one.
        predicted_octaves, voicing_logits = self.pitch(expanded, frame_mask).chunk(2, dim=2)  # (B, T, 1)
        voiced = (f0_hz[..., None] > 0) & frame_mask
        octaves = torch.log2(f0_hz[..., None].clamp(min=1) / REFERENCE_HZ)
        voicing_error = F.binary_cross_entropy_with_logits(voicing_logits, voiced.to(mels.dtype), reduction="none")

        losses = dict(
            mel=masked_mean((mels - target).abs(), frame_mask),
            aligner=aligner_loss,
            duration=DURATION_WEIGHT * masked_mean(duration_error[..., None].square(), token_mask),
            length=length_error.square().mean(),
            pitch=masked_mean((predicted_octaves - octaves).abs(), voiced),
            voicing=VOICING_WEIGHT * masked_mean(voicing_error, frame_mask),
        )
        return Draft(mels, condition, path, f0_hz, mel_lengths), losses

    def speak(self, tokens: Tensor, token_lengths: Tensor, speakers: Tensor, speed: float, semitones: float) -> Draft:
        """For synthesis: the draft with predicted durations and pitch."""
        token_mask = length_mask(token_lengths, tokens.shape[1])
        states, durations = self.encode(tokens, token_mask, speakers)
        durations = (durations / speed).clamp(min=1) * token_mask[..., 0]
        ends = (durations.cumsum(1) + 0.5).long()  # round the running sum, so that rounding errors do not accumulate
        durations = ends - F.pad(ends, (1, -1))
        mel_lengths = ends[:, -1]

        n_frames = int(mel_lengths.max())
        frame_mask = length_mask(mel_lengths, n_frames)
        expanded, path = self.expand(states, durations, n_frames)
        octaves, voicing_logits = self.pitch(expanded, frame_mask).unbind(2)  # (B, T)
        voiced = (voicing_logits > 0) & frame_mask[..., 0]
        f0_hz = torch.where(voiced, REFERENCE_HZ * 2 ** (octaves + semitones / 12), 0)
        mels, condition = self.decode(expanded, f0_hz, frame_mask)
        return Draft(mels, condition, path, f0_hz, mel_lengths)

    def encode(self, tokens: Tensor, mask: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens (B, N) -> their states (B, N, W), and their predicted durations in frames (B, N)."""
        speaker = self.speakers(speakers.view(-1, 1))  # (B, 1, W)
        x = self.symbol_dropout(self.symbols(tokens))
        states = self.encoder(x + speaker, mask) + speaker
        durations = F.softplus(self.duration(states, mask) + FIRST_DURATION) * mask
        return states, durations[..., 0]

    def expand(self, states: Tensor, durations: Tensor, n_frames: int) -> tuple[Tensor, Tensor]:
        """The length regulator: whole durations (B, N) -> a state for each frame (B, T, W), and its token (B, T)."""
        batch_size, n_tokens = durations.shape
        ends = durations.cumsum(1)
        frame = torch.arange(n_frames, device=states.device).repeat(batch_size, 1)  # (B, T)
        path = torch.searchsorted(ends, frame, right=True).clamp(max=n_tokens - 1)

        # A departure: each frame is told how much of its token is left, and how long that is, both centred near 0.
        duration = durations.gather(1, path).clamp(min=1)
        frames_left = ends.gather(1, path) - frame - 0.5
        share_left = (frames_left / duration).clamp(0, 1)
        place = torch.stack([2 * share_left - 1, duration.log() - 1], dim=2)  # (B, T, 2)
        return take(states, path) + self.place(place.to(states.dtype)), path

    def decode(self, expanded: Tensor, f0_hz: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mel (B, T, M), and the condition (B, T, W) that it was decoded from."""
        condition = (expanded + self.pitches(pitch_bins(f0_hz))) * mask
        mels = self.to_mel(self.decoder(condition, mask))
        return mels.to(condition.dtype), condition  # full precision, under autocast


class FFTStack(nn.Module):
    """The encoder or the decoder: sinusoidal positions, then feed-forward Transformer blocks."""

    def __init__(self, layers: int, width: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.position_scale = nn.Parameter(torch.ones(()))
        self.blocks = nn.ModuleList(FFTBlock(width, hidden_width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        _, length, width = x.shape
        positions = sinusoids(torch.arange(length, device=x.device), width).to(x.dtype)  # (length, W)
        x = x + self.position_scale * positions
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


class FFTBlock(nn.Module):
    """Self-attention, then a convolutional feed-forward layer; both pre-norm and residual."""

    KERNEL = 9

    def __init__(self, width: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.mixer = nn.MultiheadAttention(width, num_heads=2, bias=False, batch_first=True)
        self.up = Conv(width, hidden_width, kernel=self.KERNEL)
        self.down = Conv(hidden_width, width)
        self.mixer_norm = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.mixer_norm(x) * mask
        y, _ = self.mixer(y, y, y, key_padding_mask=~mask[..., 0], need_weights=False)
        x = x + self.dropout(y)

        y = self.up(self.norm(x) * mask) / math.sqrt(self.KERNEL)
        y = self.down(F.gelu(y))
        return x + self.dropout(y)


class Predictor(nn.Module):
    """A variance predictor of [FS2], for duration or pitch: (B, length, n_in) -> (B, length, n_out)."""

    def __init__(self, n_in: int, width: int, n_out: int, layers: int, kernel: int, dropout: float) -> None:
        super().__init__()
        input_widths = [n_in] + [width] * (layers - 1)
        self.convs = nn.ModuleList(Conv(input_width, width, kernel) for input_width in input_widths)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.out = nn.Linear(width, n_out)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        x = torch.lerp(states.detach(), states, PREDICTOR_GRADIENT)  # the same values, with a smaller gradient
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = conv(x * mask).relu()
            x = self.dropout(norm(x))
        return self.out(x).to(states.dtype)  # full precision, under autocast


def pitch_bins(f0_hz: Tensor) -> Tensor:
    """Each F0's row in the table of pitch embeddings."""
    lowest = math.log1p(LOWEST_HZ / 700)  # on the mel scale, whose constant factor cancels
    highest = math.log1p(HIGHEST_HZ / 700)
    share = (torch.log1p(f0_hz / 700) - lowest) / (highest - lowest)
    bins = 1 + (PITCH_BINS - 2) * share.clamp(0, 1)
    return torch.where(f0_hz > 0, bins.round().long(), 0)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(...) -> (..., width): the Transformer's embedding of a position, sines first."""
    frequencies = 10000 ** -torch.linspace(0, 1, width // 2, device=positions.device)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


# ---- Our variants ----


class ConvStack(nn.Module):
    """In place of `FFTStack`: each block hears only `kernel` neighbours, so no positions are needed."""

    def __init__(self, layers: int, width: int, hidden_width: int, dropout: float, kernel: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ConvBlock(width, hidden_width, dropout, kernel) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


class ConvBlock(nn.Module):
    """A depthwise convolution over time, then a feed-forward layer; both pre-norm and residual."""

    def __init__(self, width: int, hidden_width: int, dropout: float, kernel: int) -> None:
        super().__init__()
        self.mixer = Conv(width, width, kernel, groups=width)
        self.up = Conv(width, hidden_width)
        self.down = Conv(hidden_width, width)
        self.mixer_norm = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.mixer(self.mixer_norm(x) * mask)
        x = x + self.dropout(y)

        y = self.up(self.norm(x)).relu()
        return x + self.dropout(self.down(y))


def corrected_guess(
    denoiser: DiffNet, x_t: Tensor, t: Tensor, smooth: Tensor, mask: Tensor, alpha_bar: Tensor, residual_std: float
) -> Tensor:
    """ε_θ as the best linear guess, plus the denoiser's correction: the preconditioning of Karras et al. 2022.

    Take a real mel to be the smooth one plus detail of deviation `residual_std`. Then what x_t holds beyond the
    smooth mel is that detail plus the noise, and the best guess shares it out between them by their variances.
    """
    alpha_bar = alpha_bar[:, None, None]
    noise_std = (1 / alpha_bar - 1).sqrt()  # at the clean mel's scale
    total_std = (noise_std.square() + residual_std**2).sqrt()
    excess = (x_t / alpha_bar.sqrt() - smooth) / total_std  # (B, T, M), of unit variance

    guess = noise_std / total_std * excess
    guess_error_std = residual_std / total_std  # so the correction's target has unit variance too
    condition = 2 * smooth  # nearer to unit variance
    correction = denoiser(excess.mT, t, condition.mT, mask).mT
    return guess + guess_error_std * correction


class Aligner(nn.Module):
    """Finds each frame's token, for training only: a Gaussian for each symbol, shifted by its two neighbours.

    It learns as Glow-TTS does (Kim et al. 2020): find the likeliest monotonic path, then make that path likelier.
    It is kept this weak on purpose. Given a whole encoder's context, one token learns to swallow a syllable.
    """

    TABLE_GAIN = 8  # multiplies the table's effective learning rate
    MAX_LOG_PRECISION = 3  # so that no Gaussian collapses onto frames that are all alike, such as digital silence
    DIAGONAL_PULL = 30  # the log-likelihood that a frame loses for lying a whole sentence away from the diagonal

    def __init__(self, n_symbols: int, n_cepstra: int = 13) -> None:
        super().__init__()
        self.n_cepstra = n_cepstra
        n_features = 2 * n_cepstra  # with their slopes
        # A mean and a log precision for the symbol itself, and a shift of both for the token on each side of it.
        self.table = nn.Embedding(n_symbols, 3 * 2 * n_features)
        nn.init.zeros_(self.table.weight)  # so the pull to the diagonal decides the first alignments

    def forward(
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, mel_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens (B, N) and mels (B, T, M) -> each frame's token (B, T), and that path's negative log-likelihood."""
        token_at = relative_positions(tokens.shape[1], token_lengths)  # (B, N)
        frame_at = relative_positions(mels.shape[1], mel_lengths)  # (B, T)
        token_mask = token_at[..., None] < 1
        frame_mask = frame_at[..., None] < 1

        with torch.autocast(mels.device.type, enabled=False):  # the density is a small difference of large terms
            x = cepstra_with_slopes(mels, frame_mask, self.n_cepstra)  # (B, T, C)
            mean, precision = self._gaussians(tokens, token_mask)  # (B, N, C)
            log_density = gaussian_log_density(x, mean, precision)  # (B, N, T)

        off_diagonal = (token_at[:, :, None] - frame_at[:, None, :]).clamp(-1, 1)
        path = monotonic_path(log_density - self.DIAGONAL_PULL * off_diagonal.square(), token_lengths, mel_lengths)
        on_path = log_density.gather(1, path[:, None]).mT  # (B, T, 1)
        n_numbers = mel_lengths.sum() * x.shape[2]
        return path, -(on_path * frame_mask).sum() / n_numbers

    def _gaussians(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's mean and precision (B, N, C)."""
        rows = self.TABLE_GAIN * self.table(tokens) * mask
        own, for_next, for_previous = rows.chunk(3, dim=2)
        from_neighbours = (shifted(for_next, 1) + shifted(for_previous, -1)) / 2
        mean, log_precision = (own + from_neighbours).chunk(2, dim=2)
        return mean, log_precision.clamp(max=self.MAX_LOG_PRECISION).exp()


def cepstra_with_slopes(mels: Tensor, mask: Tensor, n_cepstra: int) -> Tensor:
    """(B, T, M) -> (B, T, 2·n_cepstra), standardised over each item's frames in `mask` (B, T, 1)."""
    n_mels = mels.shape[2]
    bin_at = (torch.arange(n_mels, device=mels.device, dtype=mels.dtype) + 0.5) / n_mels
    dct = torch.cos(torch.pi * bin_at[:, None] * torch.arange(n_cepstra, device=mels.device))  # (M, n_cepstra)
    cepstra = mels @ dct

    n_frames = mask.sum(1, keepdim=True)
    mean = (cepstra * mask).sum(1, keepdim=True) / n_frames
    cepstra = (cepstra - mean) * mask
    slopes = (shifted(cepstra, -1) - shifted(cepstra, 1)) * mask
    features = torch.cat([cepstra, slopes], dim=2)
    variance = features.square().sum(1, keepdim=True) / n_frames
    return features * (variance + 1e-3).rsqrt()


def gaussian_log_density(x: Tensor, mean: Tensor, precision: Tensor) -> Tensor:
    """log N(x[t]; mean[n], 1 / precision[n]) plus a constant: (B, T, C) and (B, N, C) -> (B, N, T)."""
    # Expanding the square gives matrix products, so no (B, N, T, C) tensor is made.
    cross = (mean * precision) @ x.mT
    square = precision @ x.square().mT
    offset = (precision.log() - precision * mean.square()).sum(2, keepdim=True)
    return cross + (offset - square) / 2


@torch.no_grad()
def monotonic_path(scores: Tensor, token_lengths: Tensor, frame_lengths: Tensor) -> Tensor:
    """(B, N, T) -> (B, T): each frame's token on the best path that gives every token, in order, a frame or more.

    This is monotonic alignment search: Kim et al. 2020, algorithm 1.
    """
    batch_size, n_tokens, n_frames = scores.shape

    # Q[t, b, n] is the score of the best path that is on token n at frame t. It came from the same token or the one
    # before. Both are views of one table, which has a column of -inf for the token before the first.
    table = scores.new_full((n_frames, batch_size, 1 + n_tokens), -torch.inf)
    q = table[..., 1:]
    q_token_before = table[..., :-1]
    q[0, :, 0] = scores[:, 0, 0]
    for stay, advance, score, q_next in zip(q, q_token_before, scores.unbind(2)[1:], q[1:], strict=False):
        q_next.copy_(torch.maximum(stay, advance) + score)

    # advanced[t - 1, b, n] is 1 if that best path came from the token before. On padding, nothing moves.
    real = torch.arange(1, n_frames, device=scores.device)[:, None] < frame_lengths  # (T - 1, B)
    advanced = ((q_token_before[:-1] >= q[:-1]) & real[..., None]).long()
    advanced[..., 0] = 0

    # Walk back from the last token.
    token = token_lengths.long()[:, None] - 1  # (B, 1)
    path = [token]
    for moves in reversed(advanced.unbind()):
        token = token - moves.gather(1, token)
        path.append(token)
    return torch.cat(path[::-1], dim=1)


# ---- Helpers ----

# The repeated layers, for torch.compile to take one at a time.
BLOCKS: tuple[type[nn.Module], ...] = (FFTBlock, ConvBlock, GatedLayer)


class Conv(nn.Conv1d):
    """A length-preserving convolution over (B, length, channels), the layout that the other layers use."""

    def __init__(self, n_in: int, n_out: int, kernel: int = 1, dilation: int = 1, groups: int = 1) -> None:
        super().__init__(n_in, n_out, kernel, padding=dilation * (kernel // 2), dilation=dilation, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        # The first two cases give what the last line would. They take a quarter off the small model's step on a CPU.
        if self.kernel_size == (1,):
            return F.linear(x, self.weight[..., 0], self.bias)
        if self.groups > 1:
            image = x[:, None].permute(0, 3, 1, 2)  # (B, channels, 1, length), stored channels last
            padding = (0, int(self.padding[0]))
            dilation = (1, self.dilation[0])
            y = F.conv2d(image, self.weight[:, :, None], self.bias, 1, padding, dilation, self.groups)
            return y.permute(0, 2, 3, 1).flatten(1, 2)
        return super().forward(x.mT).mT.contiguous()


def can_denoise(model: DiffSpeech) -> Tensor:
    """Whether the denoiser has had an update. Its last layer starts at zero, so any copy of the weights can tell.

    The buffer is for a checkpoint that says so although the layer is still zero.
    """
    return model.denoiser.out.weight.any() | model.denoiser_trained.bool()


def record_denoiser_trained(model: DiffSpeech, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    """A state-dict hook: checkpoints say in so many words whether the denoiser has had an update."""
    state[prefix + "denoiser_trained"] = can_denoise(model).long()


def seeded_noise(like: Tensor, seed: int) -> Tensor:
    """Normal noise (T, M) for mels (B, T, M). A frame's is the same on any device, whatever else is in the batch."""
    _, n_frames, n_mels = like.shape
    whole_blocks = math.ceil(n_frames / 16) * 16  # torch draws in sixteens, and draws a ragged end differently
    noise = torch.randn(whole_blocks, n_mels, generator=torch.Generator().manual_seed(seed))
    return noise[:n_frames].to(like)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(B,) -> (B, size, 1), false on padding."""
    return (torch.arange(size, device=lengths.device) < lengths[:, None])[..., None]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of values (B, length, width) where the mask is true, or 0 if it never is."""
    return (values.mean(2, keepdim=True) * mask).sum() / mask.sum().clamp(min=1)


def relative_positions(size: int, lengths: Tensor) -> Tensor:
    """(B,) -> (B, size): the middle of each place, as a share of its item's length. Padding lies past 1."""
    return (torch.arange(size, device=lengths.device) + 0.5) / lengths[:, None]


def shifted(x: Tensor, by: int) -> Tensor:
    """(B, length, width) moved `by` places later, or earlier if that is negative. Zeros fill the gap."""
    return F.pad(x, (0, 0, by, -by))


def take(values: Tensor, indices: Tensor) -> Tensor:
    """values[b, indices[b]] for each item b: (B, N, width) and (B, ...) -> (B, ..., width)."""
    batch_size, n_tokens, _ = values.shape
    first_row = n_tokens * torch.arange(batch_size, device=values.device)
    rows = first_row[:, None] + indices.flatten(1)  # of the flattened batch
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, indices.shape)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Afterwards each layer has the mode that it had."""
    training = [layer for layer in model.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
