"""Multi-speaker Tacotron 2, with its losses and collate function.

An encoder turns the text into a memory, one vector a token. A decoder then makes the mel spectrogram a few frames at
a time: from the last frame, passed through a prenet, and from the part of the memory that it attends to. It also
says when to stop. A postnet, which sees the whole result, adds a correction.

The model is section 2.2 of Shen et al. 2018, "Natural TTS Synthesis by Conditioning WaveNet on Mel Spectrogram
Predictions", laid out as in ttslearn. That paper gives the attention in words; its equations are in
  [LSA] Chorowski et al. 2015, "Attention-Based Models for Speech Recognition"

Departures from the paper, as in ttslearn:
- A speaker's embedding is joined to every vector of the memory.
- Each decoder step gives r frames, where the paper's gives one.
- The attention's query is the state of the first of the decoder's two LSTMs.
Departures from both:
- Padding reaches no convolution or batch statistic.
- Mels are standardised inside the model, and the postnet's correction starts small.
- Location attention gets a guided-attention loss (Tachibana et al. 2018).
- Prenet dropout runs once a layer (twice in ttslearn), and in synthesis a batch shares its seeded masks.
Options, which the `small` preset uses:
- `mel_loss="l1"` takes the absolute error of the mels, which blurs them less than the paper's squared error.
- `attention="window"` is hard monotonic attention, after He et al. 2019. It aligns in seconds, and in training
  each LSTM runs over all steps in one call. It has no guided-attention loss and no zoneout. See `WindowDecoder`.

Axes: B batch, N tokens, T frames, S = T / r decoder steps, M mels, W memory width. Token 0 is padding.

>>> model = Tacotron2(n_symbols=30, n_speakers=2, **PRESETS["small"])
>>> items = [(torch.randint(1, 30, (n,)), torch.randn(4 * n, 80), 1) for n in (7, 9)]
>>> tokens, token_lengths, mels, mel_lengths, stops, speakers = collate(items, model.r)
>>> losses, attention = model.losses(tokens, token_lengths, mels, mel_lengths, stops, speakers)
>>> sum(losses.values()).backward()
>>> mels, mel_lengths, attention, stopped = model.generate(tokens, token_lengths, speakers)
>>> mels.shape[-1]
80
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

__all__ = ["BLOCKS", "PRESETS", "Batch", "Tacotron2", "alignment_score", "collate", "guided_attention_loss"]

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(
        attention="window",
        embedding_width=192,
        encoder_width=192,
        speaker_width=16,
        prenet_width=128,
        decoder_width=256,
        attention_width=64,
        postnet_width=128,
        postnet_layers=3,
        dropout=0.3,
        mel_loss="l1",
        zoneout=0.0,  # only location attention has it
    ),
    "paper": {},
}

MEL_ERRORS: dict[str, Callable[[Tensor], Tensor]] = {"mse": torch.square, "l1": torch.abs}
MAX_FRAMES_PER_TOKEN = 20  # synthesis is cut off here if the model does not stop
FIRST_POSTNET_GAIN = 0.1  # of its last batch norm: a correction should start small
MOVE_WEIGHT = 0.3  # of the loss that trains window attention


class Batch(NamedTuple):
    """What `collate` gives, in the order that `Tacotron2.losses` takes it."""

    tokens: Tensor  # (B, N)
    token_lengths: Tensor  # (B,)
    mels: Tensor  # (B, T, M)
    mel_lengths: Tensor  # (B,)
    stops: Tensor  # (B, T): 1 from an item's last frame on
    speakers: Tensor  # (B, 1)


class Prediction(NamedTuple):
    """The result of teacher forcing. Its mels are standardised."""

    before: Tensor  # (B, T, M): the mels before the postnet
    after: Tensor  # (B, T, M): and after it
    stop_logits: Tensor  # (B, T)
    attention: Tensor  # (B, S, N)
    attention_losses: dict[str, Tensor]


class Step(NamedTuple):
    """The result of one decoder step in synthesis."""

    frames: Tensor  # (B, r, M)
    attention: Tensor  # (B, N)
    ended: Tensor  # (B,)


Layer = Callable[[Tensor], Tensor]
Projection = Callable[[Tensor], tuple[Tensor, Tensor]]  # decoder outputs -> frames and stop logits


# ---- The paper's method ----


class Tacotron2(nn.Module):
    """Tokens to mels. The defaults are the paper's sizes. Set `mel_mean` and `mel_std` from the corpus."""

    mel_mean: Tensor
    mel_std: Tensor

    def __init__(
        self,
        n_symbols: int = 52,
        n_speakers: int = 1,
        n_mels: int = 80,
        r: int = 2,  # the reduction factor: frames from each decoder step
        attention: str = "location",
        embedding_width: int = 512,
        encoder_width: int = 512,
        speaker_width: int = 64,
        prenet_width: int = 256,
        decoder_width: int = 1024,
        attention_width: int = 128,
        location_filters: int = 32,
        location_kernel: int = 31,
        postnet_width: int = 512,
        postnet_layers: int = 5,
        dropout: float = 0.5,
        prenet_dropout: float = 0.5,
        zoneout: float = 0.1,
        *,
        mel_loss: str = "mse",
    ) -> None:
        super().__init__()
        if mel_loss not in MEL_ERRORS:
            raise ValueError(f"mel_loss is one of {', '.join(MEL_ERRORS)}")
        if attention not in ("location", "window") or r < 1 or postnet_layers < 1:
            raise ValueError("attention must be 'location' or 'window', and r and postnet_layers at least 1")
        if encoder_width % 2 or location_kernel % 2 == 0 or prenet_dropout >= 1:
            raise ValueError("encoder_width must be even, location_kernel odd, and prenet_dropout under 1")
        self.r = r
        self.mel_error = MEL_ERRORS[mel_loss]
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("mel_mean", torch.zeros(n_mels))
        self.register_buffer("mel_std", torch.ones(n_mels))

        # The encoder: three convolutions and a bidirectional LSTM.
        self.symbols = nn.Embedding(n_symbols, embedding_width, padding_idx=0)
        self.speakers = nn.Embedding(n_speakers, speaker_width)
        convs = [ConvLayer(n_in, encoder_width) for n_in in (embedding_width, encoder_width, encoder_width)]
        for layer in convs:
            nn.init.xavier_uniform_(layer.conv.weight, gain=nn.init.calculate_gain("relu"))
        self.convs = nn.ModuleList(convs)
        self.onward = nn.LSTM(encoder_width, encoder_width // 2, batch_first=True)
        self.back = nn.LSTM(encoder_width, encoder_width // 2, batch_first=True)
        memory_width = encoder_width + speaker_width

        # The decoder.
        self.prenet = Prenet(n_mels, prenet_width, prenet_dropout)
        self.decoder: LocationDecoder | WindowDecoder
        if attention == "location":
            self.decoder = LocationDecoder(
                memory_width, prenet_width, decoder_width, attention_width, location_filters, location_kernel, zoneout
            )
        else:
            self.decoder = WindowDecoder(memory_width, prenet_width, decoder_width, attention_width, r, dropout)
            self.aligner = Aligner(n_symbols)
        self.to_frames = nn.Linear(decoder_width + memory_width, n_mels * r, bias=False)
        self.to_stop = nn.Linear(decoder_width + memory_width, r)

        # The postnet.
        widths = [n_mels] + [postnet_width] * (postnet_layers - 1) + [n_mels]
        postnet = [ConvLayer(n_in, n_out) for n_in, n_out in itertools.pairwise(widths)]
        nn.init.constant_(postnet[-1].norm.weight, FIRST_POSTNET_GAIN)
        self.postnet = nn.ModuleList(postnet)

    def forward(
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, speakers: Tensor, mel_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Teacher-forced: mels before and after the postnet (B, T, M), stop logits (B, T), attention (B, S, N).

        Window attention trains only through `losses`. Its choices are hard, so no gradient reaches it or its aligner
        from these outputs.
        """
        if mel_lengths is None:
            mel_lengths = torch.full_like(token_lengths, mels.shape[1])
        predicted = self._teacher_force(tokens, token_lengths, self._standardise(mels), mel_lengths, speakers)
        before = self._unstandardise(predicted.before)
        after = self._unstandardise(predicted.after)
        return before, after, predicted.stop_logits, predicted.attention

    def losses(
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, mel_lengths: Tensor, stops: Tensor, speakers: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The terms to add up for a batch from `collate`, by name, and its attention (B, S, N)."""
        target = self._standardise(mels)
        predicted = self._teacher_force(tokens, token_lengths, target, mel_lengths, speakers)

        mel_error = self.mel_error(predicted.before - target) + self.mel_error(predicted.after - target)  # (B, T, M)
        # Padding is masked below, so each sentence has one frame whose label is 1.
        stop_error = F.binary_cross_entropy_with_logits(predicted.stop_logits, stops.to(target), reduction="none")
        frame_mask = length_mask(mel_lengths, mels.shape[1])
        losses = dict(mel=masked_mean(mel_error.mean(2), frame_mask), stop=masked_mean(stop_error, frame_mask))
        return predicted.attention_losses | losses, predicted.attention

    @torch.no_grad()
    def generate(self, tokens: Tensor, token_lengths: Tensor, speakers: Tensor, seed: int = 0) -> tuple[Tensor, ...]:
        """Mels (B, T, M), their lengths, attention (B, S, N), and whether each item stopped before its cap.

        In either mode the model runs as in evaluation. `seed` sets the prenet's dropout, which is always on.
        """
        with evaluating(self):
            memory, mask = self._encode(tokens, token_lengths, speakers)
            prenet = functools.partial(self.prenet, generator=torch.Generator().manual_seed(seed))
            first_frame = self.mel_mean.new_zeros(len(tokens), len(self.mel_mean))

            # Decode until every item has stopped or reached its cap. Its length is the cap until it stops.
            step_lengths = (MAX_FRAMES_PER_TOKEN * token_lengths // self.r).clamp(min=1)
            stopped = torch.zeros_like(token_lengths, dtype=torch.bool)
            steps = []
            for step in self.decoder.decode(memory, mask, prenet, self._project, first_frame):
                steps.append(step)
                stops_now = step.ended & (len(steps) <= step_lengths)
                stopped |= stops_now
                step_lengths = step_lengths.masked_fill(stops_now, len(steps))
                if (step_lengths <= len(steps)).all():
                    break

            before = torch.cat([step.frames for step in steps], dim=1)  # (B, T, M)
            attention = torch.stack([step.attention for step in steps], dim=1)  # (B, S, N)
            mel_lengths = step_lengths * self.r
            after = self._refine(before, length_mask(mel_lengths, before.shape[1]))
        return self._unstandardise(after), mel_lengths, attention, stopped

    def _teacher_force(
        self, tokens: Tensor, token_lengths: Tensor, target: Tensor, mel_lengths: Tensor, speakers: Tensor
    ) -> Prediction:
        """Predict each step's frames from the true frames before them. `target` (B, T, M) is standardised."""
        memory, mask = self._encode(tokens, token_lengths, speakers)

        n_frames = target.shape[1]
        target = F.pad(target, (0, 0, 0, -n_frames % self.r))  # to whole steps, whatever r it was collated for
        frame_mask = length_mask(mel_lengths, target.shape[1])
        step_ends = slice(self.r - 1, None, self.r)  # the last frame of each step
        inputs = self.prenet(shifted(target[:, step_ends], 1))  # (B, S, prenet width)

        if isinstance(self.decoder, LocationDecoder):
            outputs, attention = self.decoder(memory, mask, inputs)
            losses = dict(guided=guided_attention_loss(attention, token_lengths, mel_lengths // self.r))
        else:
            path, aligner_loss = self.aligner(tokens, token_lengths, target, mel_lengths)
            outputs, attention, move_nll = self.decoder(memory, mask, inputs, path[:, step_ends])
            step_mask = frame_mask[:, :: self.r]
            losses = dict(aligner=aligner_loss, move=MOVE_WEIGHT * masked_mean(move_nll, step_mask))

        before, stop_logits = self._project(outputs)
        after = self._refine(before, frame_mask)
        return Prediction(before[:, :n_frames], after[:, :n_frames], stop_logits[:, :n_frames], attention, losses)

    def _encode(self, tokens: Tensor, token_lengths: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        """The memory (B, N, W) and its mask (B, N)."""
        n_tokens = tokens.shape[1]
        mask = length_mask(token_lengths, n_tokens)
        x = self.symbols(tokens).mT  # (B, embedding width, N)
        for layer in self.convs:
            x = self.dropout(layer(x, mask).relu())
        x = x.mT  # (B, N, encoder width)

        # The backward LSTM reads each text reversed in front of its padding. Packing would make a GPU wait.
        reverse = (token_lengths[:, None] - 1 - torch.arange(n_tokens, device=tokens.device)) % n_tokens
        onward, _ = self.onward(x)
        back, _ = self.back(take(x, reverse))
        x = torch.cat([onward, take(back, reverse)], dim=2) * mask[..., None]

        speaker = self.speakers(speakers.view(-1, 1)).expand(-1, n_tokens, -1)  # (B, N, speaker width)
        return torch.cat([x, speaker], dim=2), mask

    def _project(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The decoder's outputs (B, S, width + W) -> frames (B, T, M) and stop logits (B, T)."""
        frames = self.to_frames(outputs).unflatten(2, (-1, self.r))  # (B, S, M, r)
        frames = frames.mT.flatten(1, 2)  # (B, T, M)
        stop_logits = self.to_stop(outputs).flatten(1)  # (B, T)
        return frames.to(self.mel_mean.dtype), stop_logits.to(self.mel_mean.dtype)  # full precision, under autocast

    def _refine(self, mels: Tensor, mask: Tensor) -> Tensor:
        """Add the postnet's correction to mels (B, T, M)."""
        *hidden_layers, last_layer = self.postnet
        x = mels.mT  # (B, M, T)
        for layer in hidden_layers:
            x = self.dropout(layer(x, mask).tanh())
        correction = self.dropout(last_layer(x, mask))
        return mels + correction.mT

    def _standardise(self, mels: Tensor) -> Tensor:
        return (mels - self.mel_mean) / self.mel_std

    def _unstandardise(self, mels: Tensor) -> Tensor:
        return mels * self.mel_std + self.mel_mean


class ConvLayer(nn.Module):
    """A convolution and a batch norm that see no padding."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(n_in, n_out, kernel_size=5, padding=2, bias=False)
        self.norm: nn.BatchNorm1d = MaskedBatchNorm(n_out)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """(B, n_in, length) with its mask (B, length) -> (B, n_out, length)."""
        mask = mask[:, None]
        x = self.conv(x * mask)
        if isinstance(self.norm, MaskedBatchNorm):
            return self.norm(x, mask)
        return self.norm(x)  # a layer put in its place, such as SyncBatchNorm, takes no mask


class Prenet(nn.Module):
    """A bottleneck on the last frame. Its dropout stays on in synthesis, so the decoder must rely on the text."""

    def __init__(self, n_mels: int, width: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(n_mels, width), nn.Linear(width, width)])
        self.dropout = dropout

    def forward(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """(..., M) -> (..., width). With a `generator`, all items share one mask, so batching changes no output."""
        for layer in self.layers:
            x = layer(x).relu()
            if generator is None:
                x = F.dropout(x, self.dropout, training=True)
            else:
                keep = torch.rand(x.shape[-1], generator=generator) >= self.dropout
                x = x * keep.to(x) / (1 - self.dropout)
        return x


class LocationDecoder(nn.Module):
    """The paper's decoder: location-sensitive attention, and two LSTMs with zoneout."""

    def __init__(
        self,
        memory_width: int,
        prenet_width: int,
        width: int,
        attention_width: int,
        filters: int,
        kernel: int,
        zoneout: float,
    ) -> None:
        super().__init__()
        self.key = nn.Linear(memory_width, attention_width)  # V and b in [LSA] eq. 9
        self.query = nn.Linear(width, attention_width, bias=False)  # W
        self.location_conv = nn.Conv1d(1, filters, kernel, padding=kernel // 2, bias=False)  # F in eq. 8
        self.location = nn.Linear(filters, attention_width, bias=False)  # U
        self.energy = nn.Linear(attention_width, 1)  # w
        self.first = ZoneoutCell(memory_width + prenet_width, width, zoneout)
        self.second = ZoneoutCell(width, width, zoneout)
        nn.init.xavier_uniform_(self.location_conv.weight, gain=nn.init.calculate_gain("tanh"))

    def attend(self, h: Tensor, alpha_sum: Tensor, keys: Tensor, memory: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The context (B, W) and weights α (B, N), from the state h (B, width) and the weights so far (B, N)."""
        f = self.location_conv(alpha_sum[:, None]).mT  # (B, N, filters): [LSA] eq. 8, on the sum of all earlier α
        hidden = torch.tanh(self.query(h)[:, None] + keys + self.location(f))  # (B, N, attention width)
        e = self.energy(hidden)[..., 0]  # (B, N): [LSA] eq. 9
        alpha = e.masked_fill(~mask, -torch.inf).softmax(1, dtype=memory.dtype)
        context = (alpha[:, None] @ memory)[:, 0]
        return context, alpha

    def forward(self, memory: Tensor, mask: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Teacher-forced, from the prenet's outputs (B, S, ·): outputs (B, S, width + W) and attention (B, S, N)."""
        keys = self.key(memory)
        zeros = memory.new_zeros(len(memory), self.first.hidden_size)

        # Attention and the first LSTM feed each other.
        h = c = zeros
        alpha_sum = mask.to(memory.dtype) / mask.sum(1, keepdim=True)  # uniform, for the first step alone
        first_states, contexts, alphas = [], [], []
        for step, x in enumerate(inputs.unbind(1)):
            context, alpha = self.attend(h, alpha_sum, keys, memory, mask)
            alpha_sum = alpha_sum + alpha if step else alpha
            h, c = self.first(torch.cat([context, x], dim=1), (h, c))
            first_states.append(h)
            contexts.append(context)
            alphas.append(alpha)

        # With a teacher, nothing that the second LSTM gives is fed back.
        h = c = zeros
        outputs = []
        for first_state, context in zip(first_states, contexts, strict=True):
            h, c = self.second(first_state, (h, c))
            outputs.append(torch.cat([h, context], dim=1))
        return torch.stack(outputs, dim=1), torch.stack(alphas, dim=1)

    def decode(self, memory: Tensor, mask: Tensor, prenet: Layer, project: Projection, frame: Tensor) -> Iterator[Step]:
        """The same steps without end, each fed the last frame (B, M) of the one before."""
        keys = self.key(memory)
        h1 = c1 = h2 = c2 = memory.new_zeros(len(memory), self.first.hidden_size)
        alpha_sum = mask.to(memory.dtype) / mask.sum(1, keepdim=True)
        for step in itertools.count():
            context, alpha = self.attend(h1, alpha_sum, keys, memory, mask)
            alpha_sum = alpha_sum + alpha if step else alpha
            h1, c1 = self.first(torch.cat([context, prenet(frame)], dim=1), (h1, c1))
            h2, c2 = self.second(h1, (h2, c2))
            frames, stop_logits = project(torch.cat([h2, context], dim=1)[:, None])  # (B, r, M) and (B, r)
            frame = frames[:, -1]
            yield Step(frames, alpha, ended=(stop_logits >= 0).any(1))  # a probability of a half or more


class ZoneoutCell(nn.LSTMCell):
    """An LSTM cell whose units each keep their old value with probability `zoneout` (Krueger et al. 2017)."""

    def __init__(self, n_in: int, width: int, zoneout: float) -> None:
        super().__init__(n_in, width)
        self.zoneout = zoneout

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        new_h, new_c = super().forward(x, state)
        h, c = state
        return self._mix(h, new_h), self._mix(c, new_c)

    def _mix(self, old: Tensor, new: Tensor) -> Tensor:
        if self.training:
            keep_old = torch.rand(old.shape, device=old.device) < self.zoneout
            return torch.where(keep_old, old, new)
        return self.zoneout * old + (1 - self.zoneout) * new  # the expected value


def collate(batch: Sequence[tuple[Any, Any, Any]], reduction_factor: int = 1) -> Batch:
    """Pad items of (tokens (N,), mel (T, M), speaker id) into a `Batch`.

    Given the model's r, each mel loses its last T mod r frames, as in ttslearn. The default keeps every frame, which
    suits a model of any r too: the model fills its last step with padding.
    """
    tokens, mels, speakers = [], [], []
    for item in batch:
        n_frames = len(item[1]) // reduction_factor * reduction_factor
        if len(item[0]) == 0 or n_frames == 0:
            raise ValueError(f"every item needs a token and at least {reduction_factor} frames")
        tokens.append(torch.as_tensor(item[0]))
        mels.append(torch.as_tensor(item[1])[:n_frames])
        speakers.append(torch.as_tensor(item[2]).reshape(1))

    mel_lengths = torch.tensor([len(mel) for mel in mels])
    speaking = length_mask(mel_lengths - 1, int(mel_lengths.max()))
    return Batch(
        tokens=pad_sequence(tokens, batch_first=True),
        token_lengths=torch.tensor([len(text) for text in tokens]),
        mels=pad_sequence(mels, batch_first=True),
        mel_lengths=mel_lengths,
        stops=(~speaking).float(),
        speakers=torch.stack(speakers).long(),
    )


# ---- Our additions and variants ----


def guided_attention_loss(attention: Tensor, token_lengths: Tensor, step_lengths: Tensor, width: float = 0.2) -> Tensor:
    """The share of attention (B, S, N) that lies far from the diagonal. `step_lengths` is frames / r.

    The penalty is W = 1 - exp(-(n/N - s/S)² / 2g²) of Tachibana et al. 2018, with `width` as g.
    """
    _, n_steps, n_tokens = attention.shape
    step_at = relative_positions(n_steps, step_lengths)  # (B, S)
    token_at = relative_positions(n_tokens, token_lengths)  # (B, N)
    off_diagonal = step_at[:, :, None] - token_at[:, None, :]  # (B, S, N)
    penalty = 1 - torch.exp(-off_diagonal.square() / (2 * width**2))
    penalty = penalty * length_mask(token_lengths, n_tokens)[:, None]
    return masked_mean((attention * penalty).sum(2), length_mask(step_lengths, n_steps))


def alignment_score(attention: Tensor, token_lengths: Tensor, step_lengths: Tensor) -> Tensor:
    """From 0 to 1: how sharp the attention (B, S, N) is, times how near the diagonal."""
    sharpness = masked_mean(attention.amax(2), length_mask(step_lengths, attention.shape[1]))
    return sharpness * (1 - guided_attention_loss(attention, token_lengths, step_lengths))


class MaskedBatchNorm(nn.BatchNorm1d):
    """A batch norm whose statistics leave padding out."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        """x (B, channels, length), and a mask (B, 1, length) that is false on padding."""
        if not self.training:
            return super().forward(x)
        x = x.to(self.weight.dtype)  # full precision, under autocast
        count = mask.sum()
        mean = (x * mask).sum((0, 2)) / count
        centred = x - mean[:, None]
        variance = (centred.square() * mask).sum((0, 2)) / count
        if self.track_running_stats:
            self._track(mean.detach(), unbiased_variance=variance.detach() * count / (count - 1).clamp(min=1))
        scale = self.weight * (variance + self.eps).rsqrt()
        return centred * scale[:, None] + self.bias[:, None]

    def _track(self, mean: Tensor, unbiased_variance: Tensor) -> None:
        """Update the running statistics as `nn.BatchNorm1d` does. With no momentum, they are a plain average."""
        n_batches = self.get_buffer("num_batches_tracked").add_(1)
        share = 1 / int(n_batches) if self.momentum is None else self.momentum
        self.get_buffer("running_mean").lerp_(mean, share)
        self.get_buffer("running_var").lerp_(unbiased_variance, share)


class WindowDecoder(nn.Module):
    """Hard monotonic attention: each step stays on its token or moves on by up to r, and that token is its context.

    In training the `Aligner` says which token each step is on. Every context is then known beforehand, so each LSTM
    runs over all steps in one call, and attention learns to predict the aligner's moves.
    """

    def __init__(
        self, memory_width: int, prenet_width: int, width: int, attention_width: int, r: int, dropout: float
    ) -> None:
        super().__init__()
        self.r = r
        self.dropout = nn.Dropout(dropout)
        self.key = nn.Linear(memory_width, attention_width)
        self.query = nn.Linear(width, (r + 1) * attention_width)  # one for each move, from 0 to r
        self.energy = nn.Linear(attention_width, 1, bias=False)
        self.first = nn.LSTM(memory_width + prenet_width, width, batch_first=True)
        self.second = nn.LSTM(memory_width + width, width, batch_first=True)

    def attend(self, h: Tensor, token: Tensor, keys: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Score the moves from `token` (B, S): log probabilities (B, S, r + 1), and the same as attention (B, S, N)."""
        last_token = mask.sum(1)[:, None, None] - 1
        window = token[..., None] + torch.arange(self.r + 1, device=token.device)  # (B, S, r + 1)
        past_the_end = window > last_token
        window = window.minimum(last_token)

        queries = self.query(h).unflatten(2, (self.r + 1, -1))  # (B, S, r + 1, attention width)
        e = self.energy(torch.tanh(take(keys, window) + queries))[..., 0]
        e = e.to(torch.promote_types(e.dtype, torch.float32))  # full precision, under autocast
        log_p_move = e.masked_fill(past_the_end, -torch.inf).log_softmax(2)

        attention = log_p_move.new_zeros(*token.shape, mask.shape[1])
        return log_p_move, attention.scatter_add(2, window, log_p_move.detach().exp())

    def forward(self, memory: Tensor, mask: Tensor, inputs: Tensor, token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `LocationDecoder`, led along each step's `token` (B, S); also each move's negative log-likelihood."""
        previous_token = F.pad(token, (1, -1))
        h1, _ = self.first(torch.cat([take(memory, previous_token), inputs], dim=2))
        h1 = self.dropout(h1)
        log_p_move, attention = self.attend(h1, previous_token, self.key(memory), mask)
        context = take(memory, token)
        h2, _ = self.second(torch.cat([context, h1], dim=2))
        outputs = torch.cat([h1 + h2, context], dim=2)

        move = (token - previous_token).clamp(max=self.r)  # it is longer only if there are more tokens than frames
        move_nll = -log_p_move.gather(2, move[..., None])[..., 0]  # (B, S)
        return outputs, attention, move_nll

    def decode(self, memory: Tensor, mask: Tensor, prenet: Layer, project: Projection, frame: Tensor) -> Iterator[Step]:
        """Moves and stops come at their median time: when the chance of not having come yet falls under a half.

        Taking each step's likeliest move would never leave a long sound, where staying is always likelier.
        """
        keys = self.key(memory)
        last_token = mask.sum(1, keepdim=True) - 1  # (B, 1)
        token = torch.zeros_like(last_token)
        context = take(memory, token)  # (B, 1, W)
        p_still_here = p_still_speaking = memory.new_ones(len(memory), 1)
        state1 = state2 = None
        while True:
            h1, state1 = self.first(torch.cat([context, prenet(frame)[:, None]], dim=2), state1)
            log_p_move, attention = self.attend(h1, token, keys, mask)

            p_still_here = p_still_here * log_p_move[..., 0].exp()
            moves_now = p_still_here < 0.5
            likeliest_move = 1 + log_p_move[..., 1:].argmax(2)
            token = torch.where(moves_now, token + likeliest_move, token)
            p_still_here = p_still_here.masked_fill(moves_now, 1)

            context = take(memory, token)
            h2, state2 = self.second(torch.cat([context, h1], dim=2), state2)
            frames, stop_logits = project(torch.cat([h1 + h2, context], dim=2))  # (B, r, M) and (B, r)
            frame = frames[:, -1]

            p_no_stop = torch.sigmoid(-stop_logits).prod(1, keepdim=True)
            p_still_speaking = p_still_speaking * torch.where(token == last_token, p_no_stop, 1)
            yield Step(frames, attention[:, 0], ended=p_still_speaking[:, 0] < 0.5)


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

BLOCKS: tuple[type[nn.Module], ...] = (ConvLayer,)  # the repeated layers, for torch.compile to take one at a time


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(B,) -> (B, size), false on padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()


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
