"""DiffSpeech: a FastSpeech 2 model draws a smooth mel, and shallow diffusion adds the detail.

Liu et al. 2022, "DiffSinger: Singing Voice Synthesis via Shallow Diffusion Mechanism", laid out as in
NATSpeech. Departures: durations come from monotonic alignment search (Kim et al. 2020), not a forced aligner;
log F0 is predicted directly, not as wavelets; there is no word-duration loss; every loss is masked.
With `mixer="conv"` depthwise convolutions replace self-attention. With `residual_std` DiffNet only corrects
the best linear guess of the noise given the smooth mel (after Karras et al. 2022), so it is useful at once.

Axes: B batch, N tokens, T frames, M mels, W width. Token 0 is padding. F0 is in Hz, 0 where unvoiced.

>>> model = DiffSpeech(n_symbols=30, n_speakers=2, **PRESETS["small"])
>>> tokens, token_lengths, speakers = torch.randint(1, 30, (2, 9)), torch.tensor([9, 7]), torch.tensor([0, 1])
>>> mels, mel_lengths, f0 = torch.randn(2, 40, 80), torch.tensor([40, 31]), torch.full((2, 40), 120.0)
>>> for stage in ("auxiliary", "diffusion"):
...     losses, alignment = model.losses(tokens, token_lengths, mels, mel_lengths, f0, speakers, stage)
...     sum(losses.values()).backward()
>>> mels, mel_lengths, alignment = model.eval().generate(tokens, token_lengths, speakers, sampling_steps=4)
>>> mels.shape[-1]
80
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["PRESETS", "DiffNet", "DiffSpeech"]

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
        shallow_steps=20,
        residual_std=0.12,
        temperature=0.8,
    ),
    "paper": {},
}


def length_mask(lengths: Tensor, size: int) -> Tensor:
    return (torch.arange(size, device=lengths.device) < lengths[:, None])[..., None]  # (B, size, 1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values.mean(2, keepdim=True) * mask).sum() / mask.sum().clamp(min=1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[..., None] * 10000 ** -torch.linspace(0, 1, width // 2, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


def take(values: Tensor, path: Tensor) -> Tensor:
    """The length regulator: (B, N, W) at each frame's token (B, T) -> (B, T, W)."""
    rows = path + values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, path.shape)


@torch.no_grad()
def monotonic_path(scores: Tensor, token_lengths: Tensor, frame_lengths: Tensor) -> Tensor:
    """(B, N, T) -> (B, T): each frame's token on the best path that gives every token, in order, a frame or more."""
    running = scores.float().cumsum(2)
    best, entries = running[:, 0], list[Tensor]()
    for row in running.unbind(1)[1:]:  # best[t]: the best path that is on this token at frame t
        gain, entry = F.pad(best - row, (1, -1), value=-1e30).cummax(1)
        best, entries = gain + row, [*entries, entry]
    frames = torch.arange(scores.shape[2], device=scores.device)
    path, end = torch.zeros_like(best, dtype=torch.long), frame_lengths[:, None]
    for token in range(len(entries), 0, -1):
        used = token < token_lengths[:, None]
        end = torch.where(used, entries[token - 1].gather(1, (end - 1).clamp(min=0)), end)
        path += used & (frames >= end)
    return path


class Aligner(nn.Module):
    """Finds each frame's token, for training only: a Gaussian for each symbol, shifted by its two neighbours.

    It is kept this weak on purpose. Given a whole encoder's context, one token learns to swallow a syllable.
    """

    def __init__(self, n_symbols: int, n_cepstra: int = 13) -> None:
        super().__init__()
        self.n_cepstra, self.table = n_cepstra, nn.Embedding(n_symbols, 12 * n_cepstra)
        nn.init.zeros_(self.table.weight)  # so the pull to the diagonal decides the first alignments

    def forward(
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, mel_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The best monotonic path (B, T), and its negative log-likelihood for each number."""

        def shares(size: int, length: Tensor | int) -> Tensor:  # positions over the length, so padding lies past 1
            return ((torch.arange(size, device=mels.device) + 0.5) / length)[..., None]

        token_at, bin_at = shares(tokens.shape[1], token_lengths[:, None]), shares(mels.shape[2], mels.shape[2])
        frame_at = shares(mels.shape[1], mel_lengths[:, None])
        frames, count = frame_at < 1, mel_lengths[:, None, None]
        with torch.autocast(mels.device.type, enabled=False):
            x = mels @ torch.cos(torch.pi * bin_at * torch.arange(self.n_cepstra, device=mels.device))
            x = (x - (x * frames).sum(1, keepdim=True) / count) * frames
            x = torch.cat([x, F.pad(x, (0, 0, -1, 1)) - F.pad(x, (0, 0, 1, -1))], 2) * frames  # with slopes
            x = x * (x.square().sum(1, keepdim=True) / count + 1e-3).rsqrt()
            own, to_next, to_previous = (8 * self.table(tokens) * (token_at < 1)).chunk(3, 2)  # 8: it learns faster
            shift = (F.pad(to_next, (0, 0, 1, -1)) + F.pad(to_previous, (0, 0, -1, 1))) / 2
            mean, log_precision = (own + shift).chunk(2, 2)
            precision = log_precision.clamp(max=3).exp()
            scores = torch.cat([mean * precision, -precision / 2], 2) @ torch.cat([x, x * x], 2).mT  # (B, N, T)
            scores = scores + (precision.log() - mean**2 * precision).sum(2, keepdim=True) / 2
        path = monotonic_path(scores - 30 * (token_at - frame_at.mT).clamp(-1, 1).square(), token_lengths, mel_lengths)
        return path, -(scores.gather(1, path[:, None]).mT * frames).sum() / (count.sum() * x.shape[2])


class Conv(nn.Conv1d):
    """A length-preserving convolution over (B, T, channels), each kind in the layout of its quickest CPU kernel."""

    def __init__(self, n_in: int, n_out: int, kernel: int = 1, dilation: int = 1, groups: int = 1) -> None:
        super().__init__(n_in, n_out, kernel, dilation=dilation, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel_size[0] == 1:
            return F.linear(x, self.weight[..., 0], self.bias)
        padding = self.dilation[0] * (self.kernel_size[0] // 2)
        if self.groups == 1:
            return F.conv1d(x.mT, self.weight, self.bias, 1, padding, self.dilation).mT.contiguous()
        image, weight = x[:, None].permute(0, 3, 1, 2), self.weight[:, :, None]  # channels last, one pixel high
        y = F.conv2d(image, weight, self.bias, 1, (0, padding), (1, self.dilation[0]), self.groups)
        return y.permute(0, 2, 3, 1).flatten(1, 2)


class Block(nn.Module):
    """Mix over time, then a feed-forward layer; both pre-norm and residual."""

    def __init__(self, mixer: str, width: int, hidden_width: int, dropout: float, kernel: int) -> None:
        super().__init__()
        self.mixer: nn.Module
        if mixer == "attention":
            self.mixer = nn.MultiheadAttention(width, 2, bias=False, batch_first=True)
        else:
            self.mixer = Conv(width, width, kernel, groups=width)
        self.up, self.down = Conv(width, hidden_width, 9 if mixer == "attention" else 1), Conv(hidden_width, width)
        self.mixer_norm = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.mixer_norm(x) * mask
        if isinstance(self.mixer, Conv):
            x = x + self.dropout(self.mixer(y))
            return x + self.dropout(self.down(self.up(self.norm(x)).relu()))
        x = x + self.dropout(self.mixer(y, y, y, ~mask[..., 0], need_weights=False)[0])
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x) * mask) / 3)))  # 3 is the root of the kernel's 9


class Stack(nn.Module):
    def __init__(self, layers: int, mixer: str, width: int, hidden_width: int, dropout: float, kernel: int = 7) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(mixer, width, hidden_width, dropout, kernel) for _ in range(layers))
        self.position_scale = nn.Parameter(torch.ones(())) if mixer == "attention" else None
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.position_scale is not None:
            x = x + self.position_scale * sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2])
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


class Predictor(nn.Module):
    def __init__(self, n_in: int, width: int, n_out: int, layers: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Conv(width if index else n_in, width, kernel) for index in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.out, self.dropout = nn.Linear(width, n_out), nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = torch.lerp(x.detach(), x, 0.1)  # the same values; a tenth of the gradient reaches the encoder
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = self.dropout(norm(conv(x * mask).relu()))
        return self.out(x).float()


class FastSpeech(nn.Module):
    """The auxiliary model. Its mels are standardised."""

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
        self.encoder = Stack(encoder_layers, mixer, width, hidden_width, dropout, encoder_kernel)
        self.symbol_dropout = nn.Dropout1d(symbol_dropout)
        self.aligner = Aligner(n_symbols)
        self.duration = Predictor(width, predictor_width, 1, 2, 3, predictor_dropout)
        self.pitch = Predictor(width, predictor_width, 2, pitch_layers, 5, predictor_dropout)
        self.pitches, self.place = nn.Embedding(256, width), nn.Linear(2, width)
        self.decoder = Stack(decoder_layers, mixer, width, hidden_width, dropout * (mixer == "attention"))
        self.to_mel = nn.Linear(width, n_mels)
        for table in (self.pitches, self.speakers):
            nn.init.normal_(table.weight, std=0.1)

    def encode(self, tokens: Tensor, mask: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        """States (B, N, W), and the predicted frames for each token (B, N, 1)."""
        voice = self.speakers(speakers.view(-1, 1))
        states = self.encoder(self.symbol_dropout(self.symbols(tokens)) + voice, mask) + voice
        return states, F.softplus(self.duration(states, mask) + 3) * mask

    def expand(self, states: Tensor, durations: Tensor, n_frames: int) -> tuple[Tensor, Tensor]:
        """States for each frame (B, T, W), told where in their token they are; and each frame's token (B, T)."""
        ends = durations.cumsum(1)
        frames = torch.arange(n_frames, device=states.device).repeat(len(states), 1)
        path = torch.searchsorted(ends, frames, right=True).clamp(max=ends.shape[1] - 1)
        length = durations.gather(1, path).clamp(min=1)
        left = ((ends.gather(1, path) - frames - 0.5) / length).clamp(0, 1)
        return take(states, path) + self.place(torch.stack([2 * left - 1, length.log() - 1], 2)), path

    def decode(self, expanded: Tensor, f0_hz: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mel (B, T, M), and the condition (B, T, W) that DiffNet shares."""
        low, high = math.log1p(50 / 700), math.log1p(900 / 700)
        bins = (1 + 254 * (torch.log1p(f0_hz / 700) - low) / (high - low)).clamp(1, 255).round().long() * (f0_hz > 0)
        condition = (expanded + self.pitches(bins)) * mask
        return self.to_mel(self.decoder(condition, mask)).float(), condition


class GatedLayer(nn.Module):
    def __init__(self, width: int, condition_width: int, dilation: int) -> None:
        super().__init__()
        self.step, self.conv = nn.Linear(width, width), Conv(width, 2 * width, 3, dilation)
        self.condition, self.out = Conv(condition_width, 2 * width), Conv(width, 2 * width)

    def forward(self, x: Tensor, step: Tensor, condition: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = (self.conv((x + self.step(step)) * mask) + self.condition(condition)).chunk(2, 2)
        residual, skip = self.out(gate.sigmoid() * value.tanh()).chunk(2, 2)
        return (x + residual) / math.sqrt(2), skip


class DiffNet(nn.Module):
    def __init__(
        self, n_mels: int = 80, condition_width: int = 256, width: int = 256, layers: int = 20, dilation_cycle: int = 1
    ) -> None:
        super().__init__()
        self.input, self.skip, self.out = Conv(n_mels, width), Conv(width, width), Conv(width, n_mels)
        self.step = nn.Sequential(nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width))
        dilations = [2 ** (index % dilation_cycle) for index in range(layers)]
        self.layers = nn.ModuleList(GatedLayer(width, condition_width, dilation) for dilation in dilations)
        for module in self.modules():
            if isinstance(module, Conv):
                nn.init.kaiming_normal_(module.weight)
        nn.init.zeros_(self.out.weight)

    def forward(self, noisy_mel: Tensor, step: Tensor, condition: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, M, T), (B,), (B, W, T) -> the noise (B, M, T). `mask` (B, T, 1) is false on padding."""
        x = self.input(noisy_mel.mT).relu()
        step, total = self.step(sinusoids(step, x.shape[2]))[:, None], torch.zeros_like(x)
        for layer in self.layers:
            x, skip = layer(x, step, condition.mT, x.new_ones(()) if mask is None else mask)
            total = total + skip
        return self.out(self.skip(total / math.sqrt(len(self.layers))).relu()).mT


class DiffSpeech(nn.Module):
    """The defaults are upstream's sizes. Set the four `mel_*` buffers from the corpus before training."""

    mel_mean: Tensor
    mel_std: Tensor
    mel_min: Tensor
    mel_max: Tensor
    alpha_bar: Tensor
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
        shallow_steps: int = 71,  # K: synthesis noises the auxiliary mel this far
        residual_std: float = 0.0,  # how far real mels lie from auxiliary ones, with mels scaled to ±1; 0 is off
        temperature: float = 1.0,  # scales the noise that synthesis draws
    ) -> None:
        super().__init__()
        if mixer not in ("attention", "conv") or not 1 <= shallow_steps <= diffusion_steps:
            raise ValueError("mixer must be 'attention' or 'conv', and shallow_steps from 1 to diffusion_steps")
        if width % 2 or denoiser_width % 2 or encoder_kernel % 2 == 0 or min(pitch_layers, denoiser_layers) < 1:
            raise ValueError("widths must be even, encoder_kernel odd, and pitch_layers and denoiser_layers at least 1")
        self.shallow_steps, self.residual_std, self.temperature = shallow_steps, residual_std, temperature
        self.auxiliary = FastSpeech(
            n_symbols,
            n_speakers,
            n_mels,
            mixer,
            width,
            hidden_width,
            encoder_layers,
            decoder_layers,
            predictor_width,
            pitch_layers,
            dropout,
            predictor_dropout,
            encoder_kernel,
            symbol_dropout,
        )
        condition_width = n_mels if residual_std else width
        self.denoiser = DiffNet(n_mels, condition_width, denoiser_width, denoiser_layers, dilation_cycle)
        for name, value in dict(mel_mean=0.0, mel_std=1.0, mel_min=-6.0, mel_max=6.0).items():
            self.register_buffer(name, torch.full((n_mels,), value))
        betas = torch.linspace(1e-4, 0.06, diffusion_steps)
        self.register_buffer("alpha_bar", (1 - betas).cumprod(0), persistent=False)
        self.register_buffer("denoiser_trained", torch.tensor(0))

    def _to_unit_range(self, mels: Tensor) -> Tensor:
        return 2 * (mels - self.mel_min) / (self.mel_max - self.mel_min).clamp(min=1e-3) - 1

    def _predict_noise(self, noisy: Tensor, step: Tensor, smooth: Tensor, condition: Tensor, mask: Tensor) -> Tensor:
        """All (B, T, ·) but `step` (B,). `smooth` is the auxiliary mel in the unit range."""
        if not self.residual_std:
            return self.denoiser(noisy.mT, step, condition.mT, mask).mT.float()
        alpha_bar = self.alpha_bar[step][:, None, None]
        noise_std = (1 / alpha_bar - 1).sqrt()
        total_std = (noise_std**2 + self.residual_std**2).sqrt()
        excess = (noisy / alpha_bar.sqrt() - smooth) / total_std  # detail plus noise, of unit variance
        correction = self.denoiser(excess.mT, step, 2 * smooth.mT, mask).mT.float()
        return (noise_std * excess + self.residual_std * correction) / total_std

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
        """The terms to add up in `stage` ("auxiliary", "diffusion" or "both"), and the alignment (B, T, N).

        The diffusion stage freezes the auxiliary model. Every item needs at least a frame for each token.
        """
        mask = length_mask(token_lengths, tokens.shape[1])
        frames = length_mask(mel_lengths, mels.shape[1])
        target, auxiliary, losses = (mels - self.mel_mean) / self.mel_std, self.auxiliary, {}
        auxiliary.train(self.training and stage != "diffusion")
        with torch.set_grad_enabled(torch.is_grad_enabled() and stage != "diffusion"):
            states, predicted = auxiliary.encode(tokens, mask, speakers)
            path, aligner_loss = auxiliary.aligner(tokens, token_lengths, target, mel_lengths)
            durations = torch.zeros_like(tokens).scatter_add(1, path, frames[..., 0].long())
            expanded, _ = auxiliary.expand(states, durations, mels.shape[1])
            smooth, condition = auxiliary.decode(expanded, f0_hz, frames)
        if stage != "diffusion":
            octaves, voicing = auxiliary.pitch(expanded, frames).chunk(2, 2)  # octaves above 150 Hz
            voiced = (f0_hz[..., None] > 0) & frames
            losses["mel"] = masked_mean((smooth - target).abs(), frames)
            losses["aligner"] = aligner_loss
            losses["duration"] = 0.1 * masked_mean((predicted.log1p() - durations[..., None].log1p()).square(), mask)
            losses["length"] = (predicted.sum((1, 2)).log1p() - mel_lengths.log1p()).square().mean()
            losses["pitch"] = masked_mean((octaves - (f0_hz[..., None].clamp(min=1) / 150).log2()).abs(), voiced)
            voicing_error = F.binary_cross_entropy_with_logits(voicing, voiced.float(), reduction="none")
            losses["voicing"] = 0.3 * masked_mean(voicing_error, frames)
        if stage != "auxiliary":
            step = torch.randint(self.shallow_steps, (len(mels),), device=mels.device)
            noise = torch.randn_like(mels)
            alpha_bar = self.alpha_bar[step][:, None, None]
            noisy = alpha_bar.sqrt() * self._to_unit_range(mels) + (1 - alpha_bar).sqrt() * noise
            smooth = self._to_unit_range(smooth.detach() * self.mel_std + self.mel_mean)
            predicted_noise = self._predict_noise(noisy, step, smooth, condition.detach(), frames)
            losses["diffusion"] = masked_mean((predicted_noise - noise).abs(), frames)
            self.denoiser_trained.clamp_(min=int(self.training))
        return losses, F.one_hot(path, tokens.shape[1]).float()

    def _sample(self, smooth: Tensor, condition: Tensor, mask: Tensor, sampling_steps: int | None, seed: int) -> Tensor:
        """Noise the auxiliary mel to step K - 1 and descend: through every step, or by DDIM in `sampling_steps`."""

        def noise(index: int) -> Tensor:  # the same for a frame whatever else is in the batch; torch draws in sixteens
            generator = torch.Generator().manual_seed(seed * (len(self.alpha_bar) + 1) + index)
            drawn = torch.randn(-(-smooth.shape[1] // 16) * 16, smooth.shape[2], generator=generator)
            return self.temperature * drawn[: smooth.shape[1]].to(smooth)

        count = min(sampling_steps or self.shallow_steps, self.shallow_steps)
        steps = [round(self.shallow_steps * (count - i) / count) - 1 for i in range(count + 1)]  # K - 1 down to -1
        alpha_bars = [*self.alpha_bar.tolist(), 1.0]  # index -1 is the clean mel
        x = alpha_bars[steps[0]] ** 0.5 * smooth + (1 - alpha_bars[steps[0]]) ** 0.5 * noise(self.shallow_steps)
        for step, lower in zip(steps, steps[1:], strict=False):
            now, then = alpha_bars[step], alpha_bars[lower]
            predicted = self._predict_noise(x, torch.full((len(x),), step, device=x.device), smooth, condition, mask)
            clean = ((x - (1 - now) ** 0.5 * predicted) / now**0.5).clamp(-1, 1)
            variance = 0.0 if sampling_steps else (1 - now / then) * (1 - then) / (1 - now)  # DDPM's posterior
            kept = (max(1 - then - variance, 0) / (1 - now)) ** 0.5
            x = then**0.5 * clean + kept * (x - now**0.5 * clean) + variance**0.5 * noise(step)
        return x

    @torch.no_grad()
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
        """Mels (B, T, M), their lengths, and the alignment (B, T, N).

        With `sampling_steps` 0, or before the diffusion stage has begun, the mels are the auxiliary model's.
        """
        mask = length_mask(token_lengths, tokens.shape[1])
        states, predicted = self.auxiliary.encode(tokens, mask, speakers)
        ends = ((predicted / speed).clamp(min=1) * mask)[..., 0].cumsum(1).add(0.5).long()  # rounding does not add up
        lengths = ends[:, -1]
        frames = length_mask(lengths, int(lengths.max()))
        expanded, path = self.auxiliary.expand(states, F.pad(ends, (1, 0)).diff(dim=1), frames.shape[1])
        octaves, voicing = self.auxiliary.pitch(expanded, frames).unbind(2)
        f0_hz = 150 * 2 ** (octaves + semitones / 12) * (voicing > 0)
        smooth, condition = self.auxiliary.decode(expanded, f0_hz, frames)
        mels = smooth * self.mel_std + self.mel_mean
        if sampling_steps != 0 and self.denoiser_trained:
            unit = self._sample(self._to_unit_range(mels), condition, frames, sampling_steps, seed)
            mels = self.mel_min + (unit + 1) / 2 * (self.mel_max - self.mel_min)
        return mels, lengths, F.one_hot(path, tokens.shape[1]).float()
