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

Axes: B batch, N tokens, T frames, S = T / r decoder steps, M mels, W memory width. Token 0 is padding, and
masks are (B, length, 1).

>>> model = Tacotron2(n_symbols=30, n_speakers=2, **PRESETS["small"])
>>> items = [(torch.randint(1, 30, (n,)), torch.randn(4 * n, 80), 1) for n in (7, 9)]
>>> tokens, token_lengths, mels, mel_lengths, stops, speakers = collate(items, model.r)
>>> losses, prediction = model(tokens, token_lengths, mels, mel_lengths, stops, speakers)
>>> sum(losses.values()).backward()
>>> mels, mel_lengths, attention, stopped = model.generate(tokens, token_lengths, speakers)
>>> mels.shape[-1]
80
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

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
    ),
    "paper": {},
}

MEL_ERRORS: dict[str, Callable[[Tensor], Tensor]] = {"mse": torch.square, "l1": torch.abs}
MAX_FRAMES_PER_TOKEN = 20  # synthesis is cut off here if the model does not stop
FIRST_POSTNET_GAIN = 0.1  # of its last batch norm: a correction should start small
MOVE_WEIGHT = 0.3  # of the loss that trains window attention


class Batch(NamedTuple):
    """What `collate` gives, in the order that `Tacotron2` takes it."""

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


class Step(NamedTuple):
    """The result of one decoder step in synthesis."""

    frames: Tensor  # (B, r, M)
    attention: Tensor  # (B, N)
    ended: Tensor  # (B,)


Layer = Callable[[Tensor], Tensor]
Projection = Callable[[Tensor], tuple[Tensor, Tensor]]  # decoder outputs -> frames and stop logits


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
        mel_loss: str = "mse",
    ) -> None:
        super().__init__()
        if attention not in ("location", "window") or mel_loss not in MEL_ERRORS:
            raise ValueError("attention must be 'location' or 'window', and mel_loss 'mse' or 'l1'")
        if encoder_width % 2 or not location_kernel % 2 or r < 1 or prenet_dropout >= 1:
            raise ValueError("encoder_width must be even, location_kernel odd, r over 0, and prenet_dropout under 1")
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
        self, tokens: Tensor, token_lengths: Tensor, mels: Tensor, mel_lengths: Tensor, stops: Tensor, speakers: Tensor
    ) -> tuple[dict[str, Tensor], Prediction]:
        """Predict each step's frames from the true ones before them: the terms to add up, by name, and the prediction.

        The arguments are a batch from `collate`, made for this model's r.
        """
        memory, mask = self._encode(tokens, token_lengths, speakers)
        target = (mels - self.mel_mean) / self.mel_std
        frame_mask = length_mask(mel_lengths, mels.shape[1])
        step_ends = slice(self.r - 1, None, self.r)  # the last frame of each step
        inputs = self.prenet(shifted(target[:, step_ends], 1))  # (B, S, prenet width)

        if isinstance(self.decoder, LocationDecoder):
            outputs, attention = self.decoder(memory, mask, inputs)
            losses = dict(guided=guided_attention_loss(attention, token_lengths, mel_lengths // self.r))
        else:
            path, aligner_loss = self.aligner(tokens, token_lengths, target, mel_lengths)
            outputs, attention, move_nll = self.decoder(memory, mask, inputs, path[:, step_ends])
            losses = dict(aligner=aligner_loss, move=MOVE_WEIGHT * masked_mean(move_nll, frame_mask[:, step_ends]))
        before, stop_logits = self._project(outputs)
        after = self._refine(before, frame_mask)

        # Padding is masked, so each sentence has one frame whose stop label is 1.
        mel_error = self.mel_error(before - target) + self.mel_error(after - target)  # (B, T, M)
        stop_error = F.binary_cross_entropy_with_logits(stop_logits, stops, reduction="none")
        losses.update(mel=masked_mean(mel_error, frame_mask), stop=masked_mean(stop_error[..., None], frame_mask))
        return losses, Prediction(before, after, stop_logits, attention)

    @in_evaluation
    def generate(self, tokens: Tensor, token_lengths: Tensor, speakers: Tensor, seed: int = 0) -> tuple[Tensor, ...]:
        """Mels (B, T, M), their lengths, attention (B, S, N), and whether each item stopped before its cap.

        `seed` sets the prenet's dropout, which stays on in evaluation.
        """
        memory, mask = self._encode(tokens, token_lengths, speakers)
        prenet = functools.partial(self.prenet, generator=torch.Generator().manual_seed(seed))
        first_frame = torch.zeros_like(self.mel_mean).expand(len(tokens), -1)

        # Decode until every item has stopped or reached its cap. Its length is the cap until it stops.
        step_lengths = math.ceil(MAX_FRAMES_PER_TOKEN / self.r) * token_lengths
        stopped = torch.zeros_like(token_lengths, dtype=torch.bool)
        steps = []
        for count, step in enumerate(self.decoder.decode(memory, mask, prenet, self._project, first_frame), 1):
            steps.append(step)
            stops_now = step.ended & (count <= step_lengths)
            stopped |= stops_now
            step_lengths = step_lengths.masked_fill(stops_now, count)
            if count >= step_lengths.max():
                break

        frames, attention, _ = zip(*steps, strict=True)
        before = torch.cat(frames, dim=1)  # (B, T, M)
        mel_lengths = step_lengths * self.r
        after = self._refine(before, length_mask(mel_lengths, before.shape[1]))
        return after * self.mel_std + self.mel_mean, mel_lengths, torch.stack(attention, dim=1), stopped

    def _encode(self, tokens: Tensor, token_lengths: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        """The memory (B, N, W), and where it is not padding (B, N)."""
        _, n_tokens = tokens.shape
        mask = length_mask(token_lengths, n_tokens)
        x = self.symbols(tokens)
        for layer in self.convs:
            x = self.dropout(layer(x, mask).relu())

        # The backward LSTM reads each text reversed in front of its padding. Packing would make a GPU wait.
        reverse = (token_lengths[:, None] - 1 - torch.arange(n_tokens, device=tokens.device)) % n_tokens
        onward, _ = self.onward(x)
        back, _ = self.back(take(x, reverse))
        speaker = self.speakers(speakers.view(-1, 1)).expand(-1, n_tokens, -1)  # (B, N, speaker width)
        return torch.cat([onward, take(back, reverse), speaker], dim=2), mask.squeeze(2)

    def _project(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The decoder's outputs (B, S, width + W) -> frames (B, T, M) and stop logits (B, T)."""
        frames = self.to_frames(outputs).unflatten(2, (-1, self.r))  # (B, S, M, r)
        return frames.mT.flatten(1, 2), self.to_stop(outputs).flatten(1)

    def _refine(self, mels: Tensor, mask: Tensor) -> Tensor:
        """Add the postnet's correction to mels (B, T, M)."""
        *hidden_layers, last_layer = self.postnet
        x = mels
        for layer in hidden_layers:
            x = self.dropout(layer(x, mask).tanh())
        return mels + self.dropout(last_layer(x, mask))


class ConvLayer(nn.Module):
    """A convolution and a batch norm that see no padding."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(n_in, n_out, kernel_size=5, padding=2, bias=False)
        self.norm = nn.BatchNorm1d(n_out)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """(B, length, n_in) -> (B, length, n_out)."""
        x = self.conv((x * mask).mT).mT
        real = mask.squeeze(2)
        return torch.zeros_like(x).index_put([real], self.norm(x[real]))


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

    def steps(self, memory: Tensor, mask: Tensor) -> Generator[Any, Any, None]:
        """Start it with `next`. Then send it each step's input (B, ·), for the output (B, width + W) and α (B, N)."""
        keys = self.key(memory)
        h1 = c1 = h2 = c2 = memory.new_zeros(len(memory), self.first.hidden_size)
        alpha_sum = mask.to(memory) / mask.sum(1, keepdim=True)  # uniform, for the first step alone
        x = yield
        for step in itertools.count():
            context, alpha = self.attend(h1, alpha_sum, keys, memory, mask)
            alpha_sum = alpha_sum + alpha if step else alpha
            h1, c1 = self.first(torch.cat([context, x], dim=1), (h1, c1))
            h2, c2 = self.second(h1, (h2, c2))
            x = yield torch.cat([h2, context], dim=1), alpha

    def forward(self, memory: Tensor, mask: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Teacher-forced, from the prenet's outputs (B, S, ·): outputs (B, S, width + W) and attention (B, S, N)."""
        steps = self.steps(memory, mask)
        next(steps)
        outputs, alphas = zip(*map(steps.send, inputs.unbind(1)), strict=True)
        return torch.stack(outputs, dim=1), torch.stack(alphas, dim=1)

    def decode(self, memory: Tensor, mask: Tensor, prenet: Layer, project: Projection, frame: Tensor) -> Iterator[Step]:
        """The same steps without end, each fed the last frame (B, M) of the one before."""
        steps = self.steps(memory, mask)
        next(steps)
        while True:
            output, alpha = steps.send(prenet(frame))
            frames, stop_logits = project(output[:, None])  # (B, r, M) and (B, r)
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

    Each mel loses its last T mod r frames, as in ttslearn, where `reduction_factor` is the model's r.
    """
    tokens, mels, speakers = [], [], []
    for text, mel, speaker in batch:
        n_frames = len(mel) // reduction_factor * reduction_factor
        tokens.append(torch.as_tensor(text))
        mels.append(torch.as_tensor(mel[:n_frames]))
        speakers.append(torch.as_tensor(speaker).reshape(1))

    mel_lengths = torch.tensor([len(mel) for mel in mels])
    is_speaking = length_mask(mel_lengths - 1, int(mel_lengths.max())).squeeze(2)
    return Batch(
        tokens=pad_sequence(tokens, batch_first=True),
        token_lengths=torch.tensor([len(text) for text in tokens]),
        mels=pad_sequence(mels, batch_first=True),
        mel_lengths=mel_lengths,
        stops=(~is_speaking).float(),
        speakers=torch.stack(speakers).long(),
    )


# ---- Our additions and variants ----


def guided_attention_loss(attention: Tensor, token_lengths: Tensor, step_lengths: Tensor, width: float = 0.2) -> Tensor:
    """The share of attention (B, S, N) that lies far from the diagonal. `step_lengths` is frames / r.

    The penalty is W = 1 - exp(-(n/N - s/S)² / 2g²) of Tachibana et al. 2018, with `width` as g.
    """
    step_at = relative_positions(attention, step_lengths)  # (B, S, 1)
    token_at = relative_positions(attention.mT, token_lengths).mT  # (B, 1, N)
    penalty = 1 - torch.exp(-(step_at - token_at).square() / (2 * width**2))
    return masked_mean((attention * penalty).sum(2, keepdim=True), step_at < 1)


def alignment_score(attention: Tensor, token_lengths: Tensor, step_lengths: Tensor) -> Tensor:
    """From 0 to 1: how sharp the attention (B, S, N) is, times how near the diagonal."""
    sharpness = masked_mean(attention.amax(2, keepdim=True), length_mask(step_lengths, attention.shape[1]))
    return sharpness * (1 - guided_attention_loss(attention, token_lengths, step_lengths))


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
        last_token = mask.sum(1).view(-1, 1, 1) - 1
        window = token[..., None] + torch.arange(self.r + 1, device=token.device)  # (B, S, r + 1)
        past_the_end = window > last_token
        window = window.minimum(last_token)

        window_keys = take(keys, window.flatten(1))  # (B, S·(r + 1), attention width)
        queries = self.query(h).view_as(window_keys)
        e = self.energy(torch.tanh(window_keys + queries)).view_as(window)
        log_p_move = e.masked_fill(past_the_end, -torch.inf).log_softmax(2, dtype=self.energy.weight.dtype)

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

        move = token - previous_token
        move_nll = -log_p_move.gather(2, move[..., None])  # (B, S, 1)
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
