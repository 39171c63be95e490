"""FastSpeech 2, which draws a smooth mel, and DiffSpeech, which adds the detail by shallow diffusion.

`FastSpeech` encodes the text, predicts each token's duration and each frame's pitch, and decodes all frames at once.
Trained by an L1 loss, its mel is too smooth. But with enough noise added it cannot be told from a real mel with as
much noise, so a denoiser that was trained on real mels can start from there, at the shallow step k, and not from pure
noise. That is `DiffSpeech`, whose two parts train in turn.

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
- In synthesis the pitch is widened to the speaker's range, and can rise at the end. See `intonation`.
- Token embeddings are not multiplied by √width, and the encoder's positions have a learnt scale, as the decoder's do.
- The speaker's embedding is added before the encoder as well as after it.
- FastSpeech's mels are standardised, dropout reaches its attention blocks, and every loss is masked.
Options, which the `small` presets use:
- `mixer="conv"` puts depthwise convolutions in place of self-attention. See `ConvBlock`.
- `pitch_dilation` lets the pitch predictor hear the whole phrase, which those convolutions do not.
- `residual_std` has DiffNet only correct a linear guess of the noise, so it is useful at once. Its condition is
  then the smooth mel, in place of the text and pitch. See `corrected_guess`.
- `symbol_dropout` hides whole symbols in training, and `temperature` scales the noise of synthesis.
- `guidance` exaggerates that correction in synthesis, which sharpens the mel: autoguidance (Karras et al. 2024), with
  the linear guess as the weaker model.
- `sampling_steps` takes fewer steps, by DDIM.

Axes: B batch, N tokens, T frames, M mels, W width. Token 0 is padding, and masks are (B, length, 1). F0 is in Hz, 0
where unvoiced. Diffusion steps count from 0, where the paper's count from 1.

>>> model = DiffSpeech(n_symbols=30, n_speakers=2, **PRESETS["small"])
>>> tokens, token_lengths, speakers = torch.randint(1, 30, (2, 9)), torch.tensor([9, 7]), torch.tensor([0, 1])
>>> mels, mel_lengths, f0 = torch.randn(2, 40, 80), torch.tensor([40, 31]), torch.full((2, 40), 120.0)
>>> for diffusion in (False, True):
...     losses, alignment = model(tokens, token_lengths, mels, mel_lengths, f0, speakers, diffusion=diffusion)
...     sum(losses.values()).backward()
>>> speech = model.generate(tokens, token_lengths, speakers, sampling_steps=4)
>>> speech.mels.shape[-1]
80
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FASTSPEECH_PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(
        mixer="conv",
        width=160,
        hidden_width=384,
        encoder_layers=6,
        decoder_layers=5,
        predictor_width=64,
        pitch_dilation=4,
        dropout=0.2,
        predictor_dropout=0.1,
        symbol_dropout=0.03,
    ),
    "paper": {},
}
PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(
        FASTSPEECH_PRESETS["small"],
        denoiser_width=128,
        denoiser_layers=4,
        dilation_cycle=2,
        shallow_steps=20,  # ᾱ is 0.89 there
        residual_std=0.12,
        temperature=0.0,  # after minutes of training the random detail is mostly grain, which sounds rough
        guidance=5.0,
        sampling_steps=2,
    ),
    "paper": {},
}

# The variance schedule β is linear between these. Checkpoints do not hold it, so a change spoils them.
FIRST_BETA = 1e-4
LAST_BETA = 0.06

DURATION_WEIGHT = 0.1  # of that loss; those not named here weigh 1
VOICING_WEIGHT = 0.3
PREDICTOR_GRADIENT = 0.1  # the share of a predictor's gradient that reaches the encoder
FIRST_DURATION = 3  # about the frames that an untrained model gives a token
PAUSE_FRAMES = 10  # a gap between words that lasts this long is a pause

REFERENCE_HZ = 150  # pitch is predicted in octaves above this
PITCH_BINS = 256  # bin 0 is unvoiced, and the rest are even on the mel scale
LOWEST_MEL = math.log1p(50 / 700)  # 50 Hz, without the scale's constant factor, which cancels
HIGHEST_MEL = math.log1p(900 / 700)
MAX_WIDENING = 2  # of a sentence's pitch range
RISE_OCTAVES = 0.5  # a question ends this far above its mean pitch
RISE_FRAMES = 20  # voiced ones, over which it climbs there: about its last word
RISE_VOICING = 2.5  # added to the logits there: a statement may end in creak, but a high tone does not
ENDING_FRAMES = 30  # the same stretch, with its unvoiced frames


class Speech(NamedTuple):
    """What a model says."""

    mels: Tensor  # (B, T, M)
    mel_lengths: Tensor  # (B,)
    path: Tensor  # (B, T): each frame's token
    f0_hz: Tensor  # (B, T): the pitch that the mels were made for
    condition: Tensor  # (B, T, W): text and pitch for each frame; E_m in the paper


def in_evaluation(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a model's method with no gradients and in evaluation mode. Each layer then has its own mode again."""

    @functools.wraps(method)
    def run(model: nn.Module, *inputs: Any, **keywords: Any) -> Any:
        modes = {layer: layer.training for layer in model.modules()}
        try:
            return torch.no_grad()(method)(model.eval(), *inputs, **keywords)
        finally:
            for layer, training in modes.items():
                layer.training = training

    return run


# ---- The papers' method: FastSpeech 2 ----


class FastSpeech(nn.Module):
    """Tokens to mels: encode the tokens, repeat each for its duration, add the pitch, and decode.

    The defaults are NATSpeech's sizes. Set the three buffers from the corpus.
    """

    mel_mean: Tensor
    mel_std: Tensor
    pitch_std: Tensor  # (speakers,): in octaves, within a sentence; 0 leaves the pitch as it is predicted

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
        pitch_dilation: int = 1,  # each of four layers in turn is dilated this many times as much as the last
        dropout: float = 0.1,
        predictor_dropout: float = 0.5,
        encoder_kernel: int = 3,  # tokens, with the conv mixer
        symbol_dropout: float = 0.0,  # the share of whole symbols hidden from the encoder in training
    ) -> None:
        super().__init__()
        if mixer not in ("attention", "conv") or width % 2 or not encoder_kernel % 2:
            raise ValueError("mixer must be 'attention' or 'conv', width even, and encoder_kernel odd")
        self.symbols = nn.Embedding(n_symbols, width, padding_idx=0)
        self.speakers = nn.Embedding(n_speakers, width)
        self.encoder = Stack(mixer, encoder_layers, width, hidden_width, dropout, encoder_kernel)
        self.symbol_dropout = nn.Dropout1d(symbol_dropout)
        self.aligner = Aligner(n_symbols)
        self.duration = Predictor(width, predictor_width, 1, kernel=3, dilations=[1, 1], dropout=predictor_dropout)
        dilations = [pitch_dilation ** (layer % 4) for layer in range(pitch_layers)]
        self.pitch = Predictor(width, predictor_width, 2, kernel=5, dilations=dilations, dropout=predictor_dropout)
        self.pitches = nn.Embedding(PITCH_BINS, width)
        self.place = nn.Linear(2, width)
        decoder_dropout = dropout if mixer == "attention" else 0.0
        self.decoder = Stack(mixer, decoder_layers, width, hidden_width, decoder_dropout, kernel=7)
        self.to_mel = nn.Linear(width, n_mels)
        nn.init.normal_(self.pitches.weight, std=0.1)
        nn.init.normal_(self.speakers.weight, std=0.1)
        self.register_buffer("mel_mean", torch.zeros(n_mels))
        self.register_buffer("mel_std", torch.ones(n_mels))
        self.register_buffer("pitch_std", torch.zeros(n_speakers))

    def forward(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        mels: Tensor,
        mel_lengths: Tensor,
        f0_hz: Tensor,
        speakers: Tensor,
        gap_tokens: Sequence[int] = (),
    ) -> tuple[dict[str, Tensor], Speech]:
        """The terms to add up, by name, and the speech as decoded with its true durations and pitch.

        Tokens are (B, N), mels (B, T, M) and F0 (B, T). Every item needs at least a frame for each token.
        `gap_tokens` are those of a space and a comma. A space at which the speaker paused is then read as a comma, so
        that transcripts without punctuation teach where a pause belongs, and do not lengthen every space.
        """
        token_mask = length_mask(token_lengths, tokens.shape[1])
        frame_mask = length_mask(mel_lengths, mels.shape[1])
        standardised = (mels - self.mel_mean) / self.mel_std
        path, aligner_loss = self.aligner(tokens, token_lengths, standardised, mel_lengths)
        durations = path.new_zeros(tokens.shape).scatter_add(1, path, frame_mask[..., 0].long())  # (B, N)
        if gap_tokens:
            space, comma = gap_tokens
            is_pause = (tokens == space) & (durations >= PAUSE_FRAMES)
            tokens = tokens.masked_fill(is_pause, comma)

        states, predicted_durations = self.encode(tokens, token_mask, speakers)
        expanded, _ = self.expand(states, durations, mels.shape[1])
        smooth, condition = self.decode(expanded, f0_hz, frame_mask)
        mel_error = (smooth - mels) / self.mel_std

        # Durations are compared as log(1 + frames): each token's, and the whole sentence's.
        duration_error = predicted_durations.log1p() - durations.log1p()  # (B, N)
        length_error = predicted_durations.sum(1).log1p() - mel_lengths.log1p()  # (B,)

        # Pitch is compared in octaves, where there is one.
        predicted_octaves, voicing_logits = self.pitch(expanded, frame_mask).chunk(2, dim=2)  # (B, T, 1)
        true_hz = f0_hz[..., None] * frame_mask
        voiced = true_hz > 0
        octaves = torch.log2(true_hz.clamp(min=1) / REFERENCE_HZ)
        voicing_error = F.binary_cross_entropy_with_logits(voicing_logits, voiced.to(mels.dtype), reduction="none")

        losses = dict(
            mel=masked_mean(mel_error.abs(), frame_mask),
            aligner=aligner_loss,
            duration=DURATION_WEIGHT * masked_mean(duration_error[..., None].square(), token_mask),
            length=length_error.square().mean(),
            pitch=masked_mean((predicted_octaves - octaves).abs(), voiced),
            voicing=VOICING_WEIGHT * masked_mean(voicing_error, frame_mask),
        )
        return losses, Speech(smooth, mel_lengths, path, f0_hz, condition)

    @in_evaluation
    def generate(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        speakers: Tensor,
        speed: float | Tensor = 1.0,
        semitones: float = 0.0,
        rise: float | Tensor = 0.0,
    ) -> Speech:
        """Speak tokens (B, N), `speed` times as fast and `semitones` higher. `rise` (B, 1) is 1 for a question."""
        token_mask = length_mask(token_lengths, tokens.shape[1])
        states, durations = self.encode(tokens, token_mask, speakers)
        durations = (durations / speed).clamp(min=1) * token_mask[..., 0]
        ends = (durations.cumsum(1) + 0.5).long()  # round the running sum, so that rounding errors do not accumulate
        durations = ends - F.pad(ends, (1, -1))
        mel_lengths = ends[:, -1]

        n_frames: Any = mel_lengths.max().item()
        frame_mask = length_mask(mel_lengths, n_frames)
        expanded, path = self.expand(states, durations, n_frames)
        octaves, voicing_logits = self.pitch(expanded, frame_mask).unbind(2)  # (B, T)
        speaker_std = self.pitch_std[speakers.view(-1, 1)]
        rise = rise * speaker_std.sign()
        is_ending = ~length_mask(mel_lengths - ENDING_FRAMES, n_frames)[..., 0]
        voiced = (voicing_logits + RISE_VOICING * rise * is_ending > 0) & frame_mask[..., 0]
        octaves = intonation(octaves, voiced.to(octaves), speaker_std, rise)
        f0_hz = REFERENCE_HZ * 2 ** (octaves + semitones / 12) * voiced
        mels, condition = self.decode(expanded, f0_hz, frame_mask)
        return Speech(mels, mel_lengths, path, f0_hz, condition)

    def encode(self, tokens: Tensor, mask: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens (B, N) -> their states (B, N, W), and their predicted durations in frames (B, N)."""
        speaker = self.speakers(speakers.view(-1, 1))  # (B, 1, W)
        x = self.symbol_dropout(self.symbols(tokens))
        states = self.encoder(x + speaker, mask) + speaker
        durations = F.softplus(self.duration(states, mask) + FIRST_DURATION) * mask
        return states, durations[..., 0]

    def expand(self, states: Tensor, durations: Tensor, n_frames: int) -> tuple[Tensor, Tensor]:
        """The length regulator: whole durations (B, N) -> a state for each frame (B, T, W), and its token (B, T)."""
        ends = durations.cumsum(1)
        frame = torch.arange(n_frames, device=states.device)
        path = (frame[:, None] >= ends[:, None, :-1]).sum(2)  # how many tokens have ended

        # A departure: each frame is told how much of its token is left, and how long that is, both centred near 0.
        duration = durations.gather(1, path).clamp(min=1)
        frames_left = ends.gather(1, path) - frame - 0.5
        share_left = (frames_left / duration).clamp(min=0)
        place = torch.stack([2 * share_left - 1, duration.log() - 1], dim=2)  # (B, T, 2)
        return take(states, path) + self.place(place.to(states)), path

    def decode(self, expanded: Tensor, f0_hz: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The smooth mel (B, T, M), M̃ in the paper, and the condition (B, T, W) that it was decoded from."""
        condition = (expanded + self.pitches(pitch_bins(f0_hz))) * mask
        standardised = self.to_mel(self.decoder(condition, mask))
        return standardised * self.mel_std + self.mel_mean, condition


class Stack(nn.Module):
    """The encoder or the decoder: sinusoidal positions, then feed-forward Transformer blocks.

    With the conv mixer each block hears only `kernel` neighbours, so no positions are needed.
    """

    def __init__(self, mixer: str, layers: int, width: int, hidden_width: int, dropout: float, kernel: int) -> None:
        super().__init__()
        self.attends = mixer == "attention"
        if self.attends:
            self.position_scale = nn.Parameter(torch.ones(()))
        block = FFTBlock if self.attends else functools.partial(ConvBlock, kernel=kernel)
        self.blocks = nn.ModuleList(block(width, hidden_width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.attends:
            _, length, width = x.shape
            positions = sinusoids(torch.arange(length, device=x.device), width)  # (length, W)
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

    def __init__(self, n_in: int, width: int, n_out: int, kernel: int, dilations: list[int], dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList()
        self.norms = nn.ModuleList()
        for dilation in dilations:
            conv = Conv(n_in, width, kernel, dilation)
            if dilation > 1:  # it starts as the identity, or distant frames would drown the near ones
                nn.init.dirac_(conv.weight)
            self.convs.append(conv)
            self.norms.append(nn.LayerNorm(width))
            n_in = width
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
    share = (torch.log1p(f0_hz / 700) - LOWEST_MEL) / (HIGHEST_MEL - LOWEST_MEL)
    bins = 1 + (PITCH_BINS - 2) * share.clamp(0, 1)
    return torch.where(f0_hz > 0, bins.round().long(), 0)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(...) -> (..., width): the Transformer's embedding of a position, sines first."""
    frequencies = 10000 ** -torch.linspace(0, 1, width // 2, device=positions.device)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


# ---- The papers' method: shallow diffusion ----


class DiffSpeech(FastSpeech):
    """`FastSpeech`, whose keywords it takes too, and a denoiser. Set `mel_min` and `mel_max` from the corpus."""

    mel_min: Tensor
    mel_max: Tensor
    alpha_bar: Tensor  # (diffusion_steps,): ᾱ_t, the share of the signal's power that is left at step t

    def __init__(
        self,
        *,
        denoiser_width: int = 256,
        denoiser_layers: int = 20,
        dilation_cycle: int = 1,
        diffusion_steps: int = 100,
        shallow_steps: int = 71,  # k: synthesis noises the smooth mel this far, to ᾱ = 0.22
        residual_std: float = 0.0,  # how far real mels lie from smooth ones, with mels scaled to ±1; 0 is off
        temperature: float = 1.0,  # scales the noise that synthesis draws
        guidance: float = 0.0,  # needs `residual_std`; 0 is off
        sampling_steps: int | None = None,  # the default of `generate`
        **fastspeech: Any,
    ) -> None:
        super().__init__(**fastspeech)
        if not 1 <= shallow_steps <= diffusion_steps or denoiser_width % 2 or not denoiser_layers:
            raise ValueError("shallow_steps must be 1 to diffusion_steps, denoiser_width even, denoiser_layers over 0")
        self.shallow_steps = shallow_steps
        self.residual_std = residual_std
        self.temperature = temperature
        self.guidance = guidance
        self.sampling_steps = sampling_steps
        n_mels, width = self.to_mel.weight.shape
        condition_width = n_mels if residual_std else width
        self.denoiser = DiffNet(n_mels, condition_width, denoiser_width, denoiser_layers, dilation_cycle)
        self.register_buffer("mel_min", torch.full((n_mels,), -6.0))
        self.register_buffer("mel_max", torch.full((n_mels,), 6.0))
        beta = torch.linspace(FIRST_BETA, LAST_BETA, diffusion_steps)
        self.register_buffer("alpha_bar", (1 - beta).cumprod(0), persistent=False)

    def forward(
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, *rest: Any, diffusion: bool = True
    ) -> tuple[dict[str, Tensor], Speech]:
        """As `FastSpeech`. With `diffusion` that part is frozen, and only the denoiser's term has a gradient."""
        if not diffusion:
            return super().forward(tokens, token_lengths, mels, *rest)
        losses, speech = in_evaluation(FastSpeech.forward)(self, tokens, token_lengths, mels, *rest)

        # Algorithm 1: add noise to each real mel up to a random shallow step, and have the denoiser name the noise.
        x_0 = self._to_unit_range(mels)
        t = torch.randint(self.shallow_steps, (len(mels),), device=mels.device)
        eps = torch.randn_like(mels)
        alpha_bar = self.alpha_bar[t][:, None, None]
        x_t = alpha_bar.sqrt() * x_0 + (1 - alpha_bar).sqrt() * eps  # eq. 1
        mask = length_mask(speech.mel_lengths, mels.shape[1])
        error = self._predict_noise(x_t, t, speech, mask) - eps
        losses["diffusion"] = masked_mean(error.abs(), mask)  # eq. 6, with L1
        return losses, speech

    @in_evaluation
    def generate(self, *inputs: Tensor, seed: int = 0, sampling_steps: int | None = None, **controls: Any) -> Speech:
        """Algorithm 2: noise FastSpeech's mel up to the shallow step, and denoise it from there.

        That takes all k steps, or `sampling_steps` of DDIM. With 0, or before the denoiser's first update has moved
        its last layer from zero, the mel stays smooth.
        """
        speech = super().generate(*inputs, **controls)
        if sampling_steps == 0 or not self.denoiser.out.weight.any():
            return speech
        smooth = self._to_unit_range(speech.mels)
        mask = length_mask(speech.mel_lengths, smooth.shape[1])
        k = self.shallow_steps
        sampling_steps = sampling_steps or self.sampling_steps
        n_steps = min(sampling_steps or k, k)
        gain = 1 + self.guidance / math.sqrt(n_steps)  # its effect builds up, so more steps take less each
        steps = [round(k * left / n_steps) - 1 for left in range(n_steps, -1, -1)]  # from k - 1 down to -1
        alpha_bars = self.alpha_bar.tolist() + [1.0]  # so step -1 is the clean mel

        def noise(index: int) -> Tensor:
            return self.temperature * seeded_noise(smooth, seed=seed * len(alpha_bars) + index)

        alpha_bar = alpha_bars[k - 1]
        x = math.sqrt(alpha_bar) * smooth + math.sqrt(1 - alpha_bar) * noise(k)  # eq. 1
        for t, t_prev in itertools.pairwise(steps):
            alpha_bar = alpha_bars[t]
            alpha_bar_prev = alpha_bars[t_prev]
            signal_scale = math.sqrt(alpha_bar)
            noise_scale = math.sqrt(1 - alpha_bar)
            eps = self._predict_noise(x, torch.full_like(speech.mel_lengths, t), speech, mask, gain)
            x_0 = ((x - noise_scale * eps) / signal_scale).clamp(-1, 1)  # eq. 1, solved for x_0
            eps = (x - signal_scale * x_0) / noise_scale  # the noise that the clipped x_0 implies

            # [DDIM] eq. 12. With the posterior's variance (its eq. 16) this is the paper's step; with none, DDIM's.
            beta = 1 - alpha_bar / alpha_bar_prev
            variance = 0.0 if sampling_steps else beta * (1 - alpha_bar_prev) / (1 - alpha_bar)
            direction = math.sqrt(max(1 - alpha_bar_prev - variance, 0)) * eps
            x = math.sqrt(alpha_bar_prev) * x_0 + direction + math.sqrt(variance) * noise(t)
        return speech._replace(mels=self.mel_min.lerp(self.mel_max, (x + 1) / 2))

    def _predict_noise(self, x_t: Tensor, t: Tensor, speech: Speech, mask: Tensor, gain: float = 1.0) -> Tensor:
        """ε_θ (B, T, M), for x_t (B, T, M) at the steps t (B,), given what FastSpeech said."""
        if self.residual_std:
            smooth = self._to_unit_range(speech.mels)
            return corrected_guess(self.denoiser, x_t, t, smooth, mask, self.alpha_bar[t], self.residual_std, gain)
        return self.denoiser(x_t, t, speech.condition, mask)

    def _to_unit_range(self, mels: Tensor) -> Tensor:
        """Diffusion works on mels whose bins each run from -1 to 1."""
        span = (self.mel_max - self.mel_min).clamp(min=1e-3)  # a bin may be constant
        return 2 * (mels - self.mel_min) / span - 1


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

    def forward(self, noisy_mel: Tensor, step: Tensor, condition: Tensor, mask: Tensor) -> Tensor:
        """(B, T, M), the steps (B,) and (B, T, condition_width) -> the noise (B, T, M)."""
        x = self.input(noisy_mel).relu()  # (B, T, width)
        step_embedding = self.step(sinusoids(step[:, None], x.shape[2]).to(condition))  # (B, 1, width): E_t

        skips: Any = 0
        for layer in self.layers:
            x, skip = layer(x, step_embedding, condition, mask)
            skips = skips + skip
        x = self.skip(skips / math.sqrt(len(self.layers))).relu()
        return self.out(x)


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


# ---- Our variants ----


def intonation(octaves: Tensor, voiced: Tensor, speaker_std: Tensor, rise: float | Tensor) -> Tensor:
    """A predicted pitch track (B, T), made as lively as the speaker's. `voiced` (B, T) is 1 or 0.

    A sentence can be said to many tunes, and the prediction is their median, which is flatter than any of them. So it
    is stretched round its mean to the speaker's deviation (B, 1): the global variance of Toda and Tokuda 2007. Few
    corpora have enough questions to learn from, so with `rise` the last word glides up to a high boundary tone.
    """
    n_voiced = voiced.sum(1, keepdim=True)
    weights = voiced / n_voiced.clamp(min=1)
    mean = (weights * octaves).sum(1, keepdim=True)
    tune = octaves - mean
    variance = (weights * tune.square()).sum(1, keepdim=True)
    widening = speaker_std * (variance + 1e-8).rsqrt()
    tune = tune * widening.clamp(1, MAX_WIDENING)

    frames_left = n_voiced - voiced.cumsum(1)
    glide = (1 - frames_left / RISE_FRAMES).clamp(min=0)
    return mean + tune + rise * glide * (RISE_OCTAVES - tune)


class ConvBlock(nn.Module):
    """In place of `FFTBlock`: a depthwise convolution over time, then a feed-forward layer."""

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
    denoiser: DiffNet, x_t: Tensor, t: Tensor, smooth: Tensor, mask: Tensor, alpha_bar: Tensor, residual_std: float,
    gain: float = 1.0,
) -> Tensor:  # fmt: skip
    """ε_θ as the best linear guess, plus `gain` times the denoiser's correction: preconditioning (Karras et al. 2022).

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
    correction = denoiser(excess, t, condition, mask)
    return guess + gain * guess_error_std * correction


class Aligner(nn.Module):
    """Finds each frame's token, for training only: a Gaussian for each symbol, shifted by its two neighbours.

    It learns as Glow-TTS does (Kim et al. 2020): find the likeliest monotonic path, then make that path likelier.
    It is kept this weak on purpose. Given a whole encoder's context, one token learns to swallow a syllable.
    """

    TABLE_GAIN = 8  # multiplies the table's effective learning rate
    MAX_LOG_PRECISION = 3  # so that no Gaussian collapses onto frames that are all alike, such as digital silence
    DIAGONAL_PULL = 30  # the log-likelihood that a frame loses for lying a whole sentence away from the diagonal
    CEPSTRA = 13
    FEATURES = 26  # with their slopes

    def __init__(self, n_symbols: int) -> None:
        super().__init__()
        # A mean and a log precision for the symbol itself, and a shift of both for the token on each side of it.
        # They start at zero, so the pull to the diagonal decides the first alignments.
        self.table = nn.Embedding(n_symbols, 6 * self.FEATURES)
        nn.init.zeros_(self.table.weight)

    def forward(
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, mel_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens (B, N) and mels (B, T, M) -> each frame's token (B, T), and that path's negative log-likelihood."""
        token_at = relative_positions(tokens, token_lengths)  # (B, N, 1)
        frame_at = relative_positions(mels, mel_lengths)  # (B, T, 1)
        frame_mask = frame_at < 1
        with torch.autocast(mels.device.type, enabled=False):  # the density is a small difference of large terms
            x = cepstra_with_slopes(mels, frame_mask, self.CEPSTRA)  # (B, T, C)
            mean, precision = self._gaussians(tokens, token_at < 1)  # (B, N, C)
            log_density = gaussian_log_density(x, mean, precision)  # (B, N, T)

        off_diagonal = (token_at - frame_at.mT).clamp(-1, 1)
        path = monotonic_path(log_density - self.DIAGONAL_PULL * off_diagonal.square(), token_lengths, mel_lengths)
        on_path = log_density.gather(1, path[:, None]).mT  # (B, T, 1)
        return path, -masked_mean(on_path, frame_mask) / self.FEATURES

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
    bin_at = torch.arange(0.5, n_mels) / n_mels
    dct = torch.cos(torch.pi * bin_at.outer(torch.arange(n_cepstra)))  # (M, n_cepstra)
    cepstra = mels @ dct.to(mels)

    weights = mask.to(mels) / mask.sum(1, keepdim=True)
    cepstra = (cepstra - weights.mT @ cepstra) * mask
    slopes = shifted(cepstra, -1) - shifted(cepstra, 1)
    features = torch.cat([cepstra, slopes], dim=2)
    variance = weights.mT @ features.square()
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

    This is monotonic alignment search: Kim et al. 2020, algorithm 1, a token at a time. It is a long chain of small
    steps, so it runs on the CPU wherever the scores are.
    """
    # totals[b, n, e] is token n's score over the first e frames, so that of frames s to e - 1 is a difference of two.
    totals = F.pad(scores.cpu().double(), (1, 0)).cumsum(2)

    # q[b, e] is the score of the best path on which the tokens so far take e frames; `start` is where the last began.
    q = F.pad(totals[:, 0, 1:], (1, 0), value=-torch.inf)
    starts = []
    for total in totals.unbind(1)[1:]:
        best, start = (q - total).cummax(1)
        q = total + F.pad(best, (1, -1), value=-torch.inf)  # a token ends after it starts
        starts.append(F.pad(start, (1, -1)))

    # Walk back from the last frame: a token ends where the next one starts.
    end = frame_lengths.cpu().long().unsqueeze(1)  # (B, 1)
    n_tokens = token_lengths.cpu().unsqueeze(1)
    moves = torch.zeros_like(q, dtype=torch.long)  # (B, T + 1): 1 at the first frame of each token but the first
    while starts:
        is_token = len(starts) < n_tokens  # and not padding
        end = starts.pop().gather(1, end).where(is_token, end)
        moves.scatter_add_(1, end, is_token.long())
    return moves[:, :-1].cumsum(1).to(scores.device)


# ---- Helpers ----


class Conv(nn.Conv1d):
    """A length-preserving convolution over (B, length, channels), the layout that the other layers use."""

    def __init__(self, n_in: int, n_out: int, kernel: int = 1, dilation: int = 1, groups: int = 1) -> None:
        super().__init__(n_in, n_out, kernel, padding=dilation * (kernel // 2), dilation=dilation, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        # The first two cases give what the last line would. They take a quarter off the small model's step on a CPU.
        if self.kernel_size == (1,):
            return F.linear(x, self.weight.squeeze(2), self.bias)
        if self.groups > 1:
            image = x.unsqueeze(1).permute(0, 3, 1, 2)  # (B, channels, 1, length), stored channels last
            y = F.conv2d(image, self.weight.unsqueeze(2), self.bias, padding="same", groups=self.groups)
            return y.squeeze(2).mT
        return super().forward(x.mT).mT.contiguous()


def seeded_noise(like: Tensor, seed: int) -> Tensor:
    """Normal noise (T, M) for mels (B, T, M). A frame's is the same on any device, whatever else is in the batch."""
    _, n_frames, n_mels = like.shape
    spare = 16  # torch draws the last sixteen numbers differently
    noise = torch.randn(n_frames + spare, n_mels, generator=torch.Generator().manual_seed(seed))
    return noise[:n_frames].to(like)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(B,) -> (B, size, 1), false on padding."""
    return torch.arange(size, device=lengths.device)[:, None] < lengths.view(-1, 1, 1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of values (B, length, width) where the mask is true, or 0 if it never is."""
    return (values.mean(2, keepdim=True) * mask).sum() / mask.sum().clamp(min=1)


def relative_positions(x: Tensor, lengths: Tensor) -> Tensor:
    """(B, length, ...) -> (B, length, 1): the middle of each place, as a share of its item. Padding lies past 1."""
    middles = torch.arange(0.5, x.shape[1], device=x.device)
    return middles[:, None] / lengths.view(-1, 1, 1)


def shifted(x: Tensor, by: int) -> Tensor:
    """(B, length, width) moved `by` places later, or earlier if that is negative. Zeros fill the gap."""
    return F.pad(x, (0, 0, by, -by))


def take(values: Tensor, indices: Tensor) -> Tensor:
    """values[b, indices[b]] for each item b: (B, N, width) and (B, T) -> (B, T, width)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
