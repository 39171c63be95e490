"""Deep clustering: an embedding for each time-frequency bin, its losses, and the k-means that makes masks of it.

Hershey, Chen, Le Roux and Watanabe 2016, "Deep clustering: discriminative embeddings for segmentation and separation".
A recurrent network gives each bin of a mixture a unit vector, so that bins with the same loudest speaker lie together.
Clusters of the vectors are then the speakers' masks. That is `EmbeddingRNN`, `affinity_loss` and `cluster`.

Departures:
- Features are standardised inside the model, with the buffers `mean` and `std`.
- `affinity_loss` is divided by the number of active bins, and the bins are not weighted by the size of their class.
- `cluster` works on the unit sphere, assigns quiet bins too, and gives soft masks unless asked for hard ones.

Our variants follow, and the paper's part needs none of them. `DCNet` is the same network with these options, all off
by default:
- `residual` stacks pre-norm residual recurrent layers on a linear input layer.
- `pitches` puts `Harmonics`, convolutions over candidate pitches, before and after those layers.
- `denoise` adds `SpeechGain`, which says how much of each bin is speech, so that noise can go to no speaker.
- `find_solos` adds a layer that says in which frames one person talks alone. `solo_loss` trains it.
- `bin_channels` adds `Refiner`, convolutions over the bins' vectors.
- `print_width` adds `Voiceprints`, a small network apart that knows a voice again. `voiceprint_loss` trains it.
The other losses are `whitened_loss` (Wang, Le Roux and Hershey 2018), and `kmeans_loss`, which trains through the
clustering (after Isik et al. 2016).

Axes: B batch, T frames, F bins, N = T·F, D embedding width, K speakers, P candidate pitches, C their channels.

>>> sources = torch.randn(2, 2, 20, 129, dtype=torch.cfloat)  # (B, K, T, F)
>>> mixture = sources.sum(1)
>>> features = mixture.abs().log()
>>> embeddings = EmbeddingRNN(hidden=32)(features)
>>> active = active_bins(mixture.abs())
>>> affinity_loss(embeddings, sources.abs().argmax(1), active).backward()
>>> tuple(cluster(embeddings[0], active[0], n_speakers=2).shape)
(2, 20, 129)
>>> kmeans_loss(DCNet(**PRESETS["small"])(features), mixture, sources).backward()
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

# The paper's method.

RNNS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
ACTIVATIONS = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "none": nn.Identity}
MASK_SHARPNESS = 6.0  # of soft masks: the logit of a bin that lies on a centre


class EmbeddingRNN(nn.Module):
    """Log magnitudes in, a unit vector for each bin out. The defaults are the paper's BLSTM."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        n_bins: int = 129,
        rnn: str = "lstm",
        hidden: int = 600,  # in each direction
        layers: int = 2,
        embedding_dim: int = 20,
        dropout: float = 0.5,
        bidirectional: bool = True,
        activation: str = "tanh",
    ) -> None:
        super().__init__()
        if rnn not in RNNS or activation not in ACTIVATIONS:
            raise ValueError(f"rnn is one of {[*RNNS]}, and activation one of {[*ACTIVATIONS]}")
        self.width = 2 * hidden if bidirectional else hidden
        self.embedding_dim = embedding_dim
        between = dropout if layers > 1 else 0.0

        self.register_buffer("mean", torch.zeros(n_bins))
        self.register_buffer("std", torch.ones(n_bins))
        self.rnn = RNNS[rnn](n_bins, hidden, layers, batch_first=True, dropout=between, bidirectional=bidirectional)
        self.dropout = nn.Dropout(dropout)
        self.embed = nn.Linear(self.width, n_bins * embedding_dim)
        self.activation = ACTIVATIONS[activation]()

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Log magnitudes (B, T, F) -> unit embeddings (B, N, D). No frame past `lengths` is heard."""
        x = (features - self.mean) / self.std
        context = self.dropout(recur(self.rnn, x, lengths))  # (B, T, width)
        vectors = self.activation(self.embed(context))  # (B, T, F·D)
        vectors = vectors.view(len(x), -1, self.embedding_dim)
        return F.normalize(vectors.to(x), dim=2)  # not in half precision, which the loss cannot use


def recur(rnn: nn.Module, x: Tensor, lengths: Tensor | None) -> Tensor:
    """Run a recurrent layer over (B, T, width). Packing keeps the padding out of the backward direction."""
    if lengths is None:
        return rnn(x)[0]
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    outputs, _ = rnn(packed)
    padded, _ = pad_packed_sequence(outputs, batch_first=True, total_length=x.shape[1])
    return padded


def active_bins(magnitude: Tensor, silence_db: float = 40) -> Tensor:
    """(..., T, F) -> whether each bin lies within `silence_db` of the loudest. The others are silence, and nobody's."""
    peak = magnitude.amax((-2, -1), keepdim=True)
    return magnitude * 10 ** (silence_db / 20) > peak


def moments(
    embeddings: Tensor, target_index: Tensor, weights: Tensor, n_speakers: int
) -> tuple[Tensor, Tensor, Tensor]:
    """VᵀWV (B, D, D), VᵀWY (B, D, K) and the diagonal of YᵀWY (B, 1, K), which is all of it that is not zero.

    V (N, D) holds the embeddings, Y (N, K) the labels as one-hot rows, and the diagonal W the bins' weights.
    With -1 for `n_speakers`, the labels say how many there are.
    """
    if target_index.shape != weights.shape:
        raise ValueError(f"targets {target_index.shape} do not fit weights {weights.shape}")
    batch, n_bins, _ = embeddings.shape
    w = weights.reshape(batch, 1, n_bins).to(embeddings)
    y = F.one_hot(target_index.reshape(batch, n_bins), n_speakers).to(embeddings)
    with torch.autocast(w.device.type, enabled=False):  # half precision is too coarse for sums over thousands of bins
        weighted = embeddings.mT * w  # VᵀW (B, D, N)
        return weighted @ embeddings, weighted @ y, w @ y


def affinity_loss(embeddings: Tensor, target_index: Tensor, vad_mask: Tensor, n_speakers: int = -1) -> Tensor:
    """‖VVᵀ - YYᵀ‖² over the active bins, divided by their number. Targets and mask are (B, T, F) or (T, F).

    This is the paper's cost (eq. 1): two bins' vectors should have a product of 1 if they have the same loudest
    speaker, and else of 0. It expands to ‖VᵀV‖² - 2‖VᵀY‖² + ‖YᵀY‖², so nothing N × N is formed. If the mask holds
    other weights than 0 and 1, each pair of bins counts by the product of theirs.
    """
    vv, vy, yy = moments(embeddings, target_index, vad_mask, n_speakers)
    cost = vv.square().sum() - 2 * vy.square().sum() + yy.square().sum()
    return cost / yy.sum().clamp(min=1)


@torch.no_grad()
def cluster(embeddings: Tensor, weights: Tensor, n_speakers: int, hard: bool = False, seed: int = 0) -> Tensor:
    """Unit embeddings (N, D) with weights (T, F) -> masks (K, T, F) that sum to 1, by k-means on the sphere.

    A `hard` mask gives each bin to its nearest centre alone.
    """
    centres = find_centres(embeddings.cpu(), weights.flatten().cpu(), n_speakers, seed)
    masks = soft_assign(embeddings, centres.to(embeddings), MASK_SHARPNESS)
    if hard:
        masks = F.one_hot(masks.argmax(0), n_speakers).T.to(masks)
    return masks.unflatten(1, weights.shape)


def find_centres(
    embeddings: Tensor, weights: Tensor, n_speakers: int, seed: int,
    n_points: int = 3000, n_starts: int = 4, iterations: int = 12,
) -> Tensor:  # fmt: skip
    """Unit centres (K, D). This runs on the CPU, so that a seed gives the same draws with any device.

    Several starts of k-means run side by side, on bins drawn in proportion to their weight. The tightest wins.
    """
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.multinomial(weights + 1e-20, n_points, replacement=True, generator=generator)
    points = embeddings[drawn]  # (points, D)

    # k-means++: a point becomes the next centre with a chance that grows with its distance from the nearest so far.
    centres = points[:n_starts, None]  # (starts, 1, D)
    for _ in range(1, n_speakers):
        distances = 1 - (centres @ points.T).amax(1)  # (starts, points)
        chosen = torch.multinomial(distances.clamp(min=1e-12), 1, generator=generator)
        centres = torch.cat([centres, points[chosen]], 1)

    for _ in range(iterations):
        closeness = centres @ points.T  # (starts, K, points)
        is_member = closeness == closeness.amax(1, keepdim=True)  # the assignment step
        sums = is_member.to(points) @ points
        centres = F.normalize(sums + 1e-6 * centres, dim=2)  # the update step; an empty cluster stays put

    tightness = (centres @ points.T).amax(1).sum(1)  # (starts,)
    return centres[tightness.argmax()]


def soft_assign(embeddings: Tensor, centres: Tensor, sharpness: float) -> Tensor:
    """(..., N, D) and (..., K, D) -> (..., K, N): each bin's shares, by how close it lies to each centre."""
    logits = (sharpness * centres) @ embeddings.mT
    return logits.softmax(-2)


# Variants: other layers.

PRESETS: dict[str, dict[str, Any]] = {
    "small": {
        "hidden": 64,
        "layers": 1,
        "embedding_dim": 6,
        "dropout": 0.0,
        "activation": "none",
        "residual": True,
        "pitches": 64,
        "bin_channels": 8,
        "print_width": 48,
    },
    "paper": {},
}


class Heads(NamedTuple):
    """All that `DCNet` predicts."""

    embeddings: Tensor  # (B, N, D), of unit length
    gains: Tensor | None  # (B, T, F), with `denoise`: each bin's share of speech
    solo_logits: Tensor | None  # (B, T), with `find_solos`: whether one person talks alone round each frame


class DCNet(EmbeddingRNN):
    """The paper's network, with our variants as options."""

    def __init__(
        self,
        n_bins: int = 129,
        rnn: str = "lstm",
        hidden: int = 600,
        layers: int = 2,
        embedding_dim: int = 20,
        dropout: float = 0.5,
        bidirectional: bool = True,
        activation: str = "tanh",
        residual: bool = False,
        pitches: int = 0,  # candidates in `Harmonics`, which needs `residual` and a mean power near 1; 0 is off
        pitch_channels: int = 16,
        rate: int = 8000,  # of the audio, in Hz; only `pitches` needs it
        *,
        band_widths: Sequence[int] = (),  # the STFT bins in each of the `n_bins`, if not 1; only `pitches` needs it
        denoise: bool = False,
        find_solos: bool = False,
        bin_channels: int = 0,  # of `Refiner`; 0 is off
        print_width: int = 0,  # of `Voiceprints`, which needs `find_solos`; 0 is off
    ) -> None:
        super().__init__(n_bins, rnn, hidden, layers, embedding_dim, dropout, bidirectional, activation)
        if pitches and not residual:
            raise ValueError("pitches needs residual")
        self.residual = residual
        self.harmonics = None
        if residual:
            del self.rnn, self.embed
            self.input = nn.Linear(n_bins, self.width)
            self.rnns = nn.ModuleList(
                RNNS[rnn](self.width, hidden, batch_first=True, bidirectional=bidirectional) for _ in range(layers)
            )
            self.norms = nn.ModuleList(nn.LayerNorm(self.width) for _ in range(layers + 1))
        if pitches:
            band_widths = band_widths or [1] * n_bins
            self.harmonics = Harmonics(band_widths, rate, pitches, pitch_channels, self.width, embedding_dim)
        elif residual:
            self.embed = nn.Linear(self.width, n_bins * embedding_dim)
        self.refiner = Refiner(n_bins, embedding_dim, bin_channels) if bin_channels else None
        self.gain = SpeechGain(self.width, n_bins) if denoise else None
        self.solo = nn.Linear(self.width, 1) if find_solos else None
        self.voiceprints = Voiceprints(n_bins, print_width) if find_solos and print_width else None

    def forward(  # type: ignore[override]
        self, features: Tensor | PackedSequence, lengths: Tensor | None = None, *, all_heads: bool = False
    ) -> Tensor | Heads:
        """Log magnitudes (B, T, F), (T, F) or packed -> unit embeddings (B, N, D), or with `all_heads` the `Heads`."""
        if isinstance(features, PackedSequence):
            features, lengths = pad_packed_sequence(features, batch_first=True)
        if features.ndim == 2:
            features = features[None]
        x = (features - self.mean) / self.std

        # The vectors are held as (B, D, N), since sums over a short last axis are several times slower.
        if self.harmonics:
            grid, summary = self.harmonics(features, lengths)
            context = self._context(x, lengths, summary)
            vectors = self.harmonics.write(grid, context, lengths)
        else:
            context = self._context(x, lengths)
            vectors = self.embed(context).view(len(x), -1, self.embedding_dim).mT.contiguous()
        if self.refiner:
            vectors = self.refiner(vectors, x, lengths)
        vectors = self.activation(vectors).to(x)  # out of half precision, which the losses cannot use
        squared_norms = (vectors * vectors).sum(1, keepdim=True) + 1e-24  # (B, 1, N)
        embeddings = (vectors * squared_norms.rsqrt()).mT  # (B, N, D)

        if not all_heads:
            return embeddings
        gains = self.gain(context, x, squared_norms.view_as(x)) if self.gain else None
        solo_logits = self.solo(context).squeeze(2).to(x) if self.solo else None
        return Heads(embeddings, gains, solo_logits)

    def _context(self, x: Tensor, lengths: Tensor | None, summary: Tensor | float = 0.0) -> Tensor:
        """Standardised features (B, T, F), and the pitch grid's `summary` if there is one -> (B, T, width)."""
        if not self.residual:
            return self.dropout(recur(self.rnn, x, lengths))
        x = self.input(x) + summary
        *norms, last_norm = self.norms
        for rnn, norm in zip(self.rnns, norms, strict=True):
            change = recur(rnn, norm(x), lengths)
            x = x + self.dropout(change)
        return last_norm(x)


class Harmonics(nn.Module):
    """The spectrum as candidate pitches see it. One small kernel then serves every voice, high or low.

    `forward` probes each candidate's harmonics and the valleys between them. `write` gives each candidate and each
    broad band a vector, and spreads those over the bins through learnt combs and triangles.
    """

    gather: Tensor
    LOW_HZ, HIGH_HZ = 62, 380
    PROBES = 16  # one at every half of a harmonic
    BANDS = 24
    CORNER_HZ = 500  # the bands are evenly spaced on a scale that is linear below this and logarithmic above
    CONVS = 2  # in `forward`, and as many in `write`
    SUMMARY_CHANNELS = 4  # of each candidate, for the recurrent layers
    COMPRESSION = 0.4  # the power of the magnitude that the probes read

    def __init__(self, band_widths: Sequence[int], rate: int, pitches: int, channels: int, width: int, dim: int):
        super().__init__()
        widths = torch.tensor(band_widths)
        stft_hz = torch.linspace(0, rate / 2, sum(band_widths))
        average = F.one_hot(torch.repeat_interleave(widths)) / widths  # (STFT bins, F); the identity without bands
        hz = stft_hz @ average  # (F,)
        f0_hz = torch.logspace(math.log10(self.LOW_HZ), math.log10(self.HIGH_HZ), pitches)[:, None]  # (P, 1)
        probes_hz = f0_hz * torch.arange(1, self.PROBES + 1) / 2  # (P, probes)
        warped = torch.log1p(hz / self.CORNER_HZ) / math.log1p(rate / 2 / self.CORNER_HZ)  # from 0 to 1
        bands = interpolation(torch.linspace(0, 1, self.BANDS), warped)  # triangles (bands, F)
        shapes = torch.cat([combs(stft_hz, f0_hz) @ average, bands])  # (P + bands, F)

        self.register_buffer("gather", interpolation(hz, probes_hz), persistent=False)
        self.spread = nn.Parameter(shapes)
        self.input = nn.Linear(self.PROBES, channels)
        self.positions = nn.Parameter(torch.zeros(pitches, channels))
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2 * self.CONVS))
        self.narrow = nn.Linear(channels, self.SUMMARY_CHANNELS)
        self.summary = nn.Linear(self.SUMMARY_CHANNELS * pitches, width)
        self.to_pitches = nn.Linear(width, pitches * dim)
        self.to_bands = nn.Linear(width, self.BANDS * dim)
        self.widen = nn.Linear(dim, channels)
        self.gate = nn.Linear(channels, dim)
        self.own = nn.Linear(channels, dim)

    def forward(self, features: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """Log magnitudes (B, T, F) -> the grid (B, T, P, C), and its summary (B, T, width)."""
        loudness = 2 * torch.exp(self.COMPRESSION * features) - 1.5  # about zero mean and unit spread
        probes = (loudness @ self.gather).unflatten(2, (-1, self.PROBES))  # (B, T, P, probes)
        grid = self.input(probes) + self.positions
        grid = convolve(self.convs[: self.CONVS], grid, lengths)
        narrowed = self.narrow(grid).relu().flatten(2)
        return grid, self.summary(narrowed)

    def write(self, grid: Tensor, context: Tensor, lengths: Tensor | None) -> Tensor:
        """The grid and the recurrent layers' output (B, T, width) -> vectors (B, D, N)."""
        batch, frames, pitches, _ = grid.shape
        voices = self.to_pitches(context).view(batch, frames, pitches, -1)  # (B, T, P, D): whose each pitch would be
        grid = convolve(self.convs[self.CONVS :], grid + self.widen(voices), lengths)
        pitch_vectors = voices * self.gate(grid).relu() + self.own(grid)  # the gate opens where that pitch sounds
        band_vectors = self.to_bands(context).view(batch, frames, self.BANDS, -1)  # for unvoiced sounds
        vectors = torch.cat([pitch_vectors, band_vectors], 2).permute(0, 3, 1, 2)  # (B, D, T, P + bands)
        return (vectors.contiguous() @ self.spread).flatten(2)


def convolve(convs: Iterable[nn.Module], grid: Tensor, lengths: Tensor | None) -> Tensor:
    """Residual convolutions over time and pitch of (B, T, P, C). Padding is heard as zeros, like the edges."""
    grid = grid.permute(0, 3, 1, 2)  # (B, C, T, P), with the channels still last in memory
    for conv in convs:
        heard = grid.relu()
        if lengths is not None:
            frames = torch.arange(grid.shape[2], device=grid.device)[:, None]
            heard = heard * (frames < lengths.to(frames)[:, None, None, None])
        grid = grid + conv(heard)
    return grid.permute(0, 2, 3, 1)


def interpolation(hz: Tensor, wanted_hz: Tensor) -> Tensor:
    """The matrix (F, wanted) that reads a spectrum between its bins, along straight lines."""
    passed = (wanted_hz.view(-1, 1) - hz[:-1]) / hz.diff()  # (wanted, F - 1): how much of each gap lies below
    passed = F.pad(passed.clamp(0, 1), (1, 0), value=1)  # all that comes before the first bin lies below
    passed = F.pad(passed, (0, 1))  # and none of what comes after the last
    return -passed.diff().T


def combs(hz: Tensor, f0_hz: Tensor, height: float = 0.3, fading_harmonics: float = 12) -> Tensor:
    """(P, bins): a ripple for each pitch, with a crest on each harmonic, fading as the harmonics grow less sure."""
    harmonic = hz / f0_hz
    ripple = height * torch.cos(math.tau * harmonic) / torch.exp(harmonic / fading_harmonics)
    return ripple.where(harmonic > 0.5, 0)


class Refiner(nn.Module):
    """Convolutions over time and frequency, which mend each bin's vector in view of the levels round it.

    The layers before say roughly where each voice should be. These see where the mixture's energy really lies.
    """

    CONVS = 2

    def __init__(self, n_bins: int, dim: int, channels: int) -> None:
        super().__init__()
        self.input = nn.Linear(dim + 1, channels)
        self.positions = nn.Parameter(torch.zeros(n_bins, channels))
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(self.CONVS))
        self.output = nn.Linear(channels, dim)

    def forward(self, vectors: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        """Vectors (B, D, N) and standardised features (B, T, F) -> vectors (B, D, N)."""
        bins = torch.cat([vectors.mT, x.flatten(1)[..., None].to(vectors)], 2)  # (B, N, D + 1)
        grid = self.input(bins).unflatten(1, x.shape[1:]) + self.positions  # (B, T, F, C)
        grid = convolve(self.convs, grid, lengths)
        return vectors + self.output(grid).flatten(1, 2).mT


class SpeechGain(nn.Module):
    """The share of each bin that is speech. An embedding's direction says whose a bin is; this says if it is anyone's.

    Its best evidence is the vector's length before that is set to 1, which is large on the harmonics of a voice.
    """

    FIRST_LOGIT = 2.0  # at first nearly everything passes

    def __init__(self, width: int, n_bins: int) -> None:
        super().__init__()
        self.from_context = nn.Linear(width, n_bins)
        self.from_level = nn.Parameter(torch.zeros(n_bins))

    def forward(self, context: Tensor, x: Tensor, squared_norms: Tensor) -> Tensor:
        """The context (B, T, width), with the features and the vectors' squared lengths (B, T, F) -> (B, T, F)."""
        logits = squared_norms.log() / 2 + self.from_context(context) + self.from_level * x
        return torch.sigmoid(logits + self.FIRST_LOGIT)


class Voiceprints(nn.Module):
    """A vector for each frame of one voice. Their sum over a second or so points the same way for the same person.

    Embeddings only part the voices of one window. These know a voice again in another, as an x-vector does (Snyder
    et al. 2018).
    """

    DIM = 32
    DILATIONS = (1, 2, 4)
    LEVEL_REACH = 16  # frames on each side, whose mean power is the level that a frame is heard against
    FLOOR = 1e-4  # of that power

    def __init__(self, n_bins: int, width: int) -> None:
        super().__init__()
        self.input = nn.Conv1d(n_bins, width, 1)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, padding=d, dilation=d) for d in self.DILATIONS)
        self.output = nn.Conv1d(width, self.DIM, 1)

    def forward(self, energy: Tensor) -> Tensor:
        """The power in each bin (B, T, F) -> (B, T, DIM). Loud frames have the longer vectors, and silence has none."""
        frame_power = energy.mean(2)[:, None]  # (B, 1, T)
        level = F.avg_pool1d(frame_power, 2 * self.LEVEL_REACH + 1, 1, self.LEVEL_REACH) + 1e-20
        x = self.input(torch.log10(energy.mT / level + self.FLOOR) + 2)  # about zero mean and unit spread
        for conv in self.convs:
            x = x + conv(F.gelu(x))
        return (self.output(F.gelu(x)) * frame_power**0.25).mT


# Variants: other losses. They take complex spectra, zero on padding: `mixture` (B, T, F) and `sources` (B, K, T, F).


def power(spectrum: Tensor) -> Tensor:
    """|z|² of a complex tensor, without the square root that `abs` takes."""
    return spectrum.real.square() + spectrum.imag.square()


def loudest(sources: Tensor) -> Tensor:
    """The labels: complex spectra (..., K, T, F) -> each bin's loudest speaker (..., T, F)."""
    return power(sources).max(-3).indices


def speech_magnitude(mixture: Tensor, gains: Tensor | None) -> Tensor:
    """The magnitude of each bin, or with `gains` that of the speech in it. It says how much the bin counts."""
    magnitude = power(mixture).sqrt()
    return magnitude if gains is None else magnitude * gains.detach()


def classic_loss(
    embeddings: Tensor, mixture: Tensor, sources: Tensor, *, gains: Tensor | None = None, silence_db: float = 40
) -> Tensor:
    """The paper's `affinity_loss`. If `gains` are given, they learn to take all the speech, and nothing else.

    The affinity loss is far the larger term, so it alone shapes the layers that the two share.
    """
    active = active_bins(speech_magnitude(mixture, gains), silence_db)
    loss = affinity_loss(embeddings, loudest(sources), active, n_speakers=sources.shape[1])
    if gains is None:
        return loss
    speech = sources.sum(1, keepdim=True)
    return loss + mask_error(gains[:, None], mixture, speech).mean()


def whitened_loss(
    embeddings: Tensor, target_index: Tensor, weights: Tensor, n_speakers: int = -1, ridge: float = 1e-4
) -> Tensor:
    """K - tr((VᵀV)⁻¹ VᵀY (YᵀY)⁻¹ YᵀV) with weighted bins: summed over speakers, what no linear map of V explains.

    This is the whitened k-means loss of Wang et al. 2018, with the speakers who are present in place of their D.
    The `ridge` keeps VᵀV invertible when the embeddings use fewer than D directions.
    """
    vv, vy, yy = moments(embeddings, target_index, weights, n_speakers)
    total = yy.sum(2, keepdim=True) + 1e-12  # of the weights, so that the ridge does not depend on the level
    vv = vv + ridge * total * torch.eye(vv.shape[1], device=vv.device)
    with torch.autocast(vv.device.type, enabled=False):
        # An inverse rather than `solve`, which Apple's GPUs lack. The `_ex` form does not wait for the device.
        inverse, _ = torch.linalg.inv_ex(vv)
        regression = inverse @ vy  # (VᵀV)⁻¹ VᵀY (B, D, K)
    class_means = vy / yy.clamp(min=1e-12)  # VᵀY (YᵀY)⁻¹ (B, D, K)
    explained = (regression * class_means).sum()  # the traces
    return (yy.count_nonzero() - explained) / len(vv)


def kmeans_loss(
    embeddings: Tensor,
    mixture: Tensor,
    sources: Tensor,
    *,
    gains: Tensor | None = None,
    iterations: int = 4,
    sharpness: float = 20.0,  # of the soft assignments in the iterations
    whitened_weight: float = 0.1,  # the masks' error gives little gradient at first
) -> Tensor:
    """The error, in bels, of the masks that k-means gives, plus some `whitened_loss` to get it started.

    K-means starts from the true speakers and drifts to the clusters that the embeddings really have, so the order
    needs no search. The masks are multiplied by `gains` (B, T, F), which so learn to leave out what is in no source.
    K-means can only cut a lone voice in pieces, so there the error is that of the gains alone.
    """
    n_speakers = sources.shape[1]
    labels = loudest(sources)
    weights = speech_magnitude(mixture, gains)
    w = weights.flatten(1).unsqueeze(1)  # (B, 1, N)

    with torch.autocast(w.device.type, enabled=False):
        # The iterations only find the members, and pass no gradient.
        points = embeddings.detach()
        members = F.one_hot(labels.flatten(1), n_speakers).mT  # (B, K, N)
        for _ in range(iterations):
            centres = F.normalize((members * w) @ points, dim=2)  # (B, K, D)
            members = soft_assign(points, centres, sharpness)
        # The last update is written (D, N) @ (N, K), so that the gradient has the layout of `DCNet`'s vectors.
        centres = F.normalize(embeddings.mT @ (members * w).mT, dim=1).mT
        masks = soft_assign(embeddings, centres, MASK_SHARPNESS).view_as(sources)
    is_sounding = power(sources).sum((2, 3), keepdim=True) > 0  # (B, K, 1, 1)
    masks = masks.where(is_sounding.sum(1, keepdim=True) > 1, is_sounding)
    if gains is not None:
        masks = masks * gains[:, None]
    bels = mask_error(masks, mixture, sources)  # (B,)
    return bels.mean() + whitened_weight * whitened_loss(embeddings, labels, weights, n_speakers)


def mask_error(masks: Tensor, mixture: Tensor, sources: Tensor, floor_share: float = 1e-3) -> Tensor:
    """log₁₀(‖m·x - s‖² / ‖s‖²), averaged over the sources s (B, K, T, F) of each mixture x (B, T, F) -> (B,).

    The error is complex, so the best mask m is the phase-sensitive one (Erdogan et al. 2015). Both energies
    get `floor_share` of the mixture's, so that a silent source cannot outweigh the rest.
    """
    x = mixture[:, None]
    error = power(masks * x - sources).sum((2, 3))  # (B, K)
    floor = floor_share * power(x).sum((2, 3)) + 1e-12
    energy = power(sources).sum((2, 3))
    ratio = (error + floor) / (energy + floor)
    return ratio.log10().mean(1)


def gain_loss(gains: Tensor, mixture: Tensor, sources: Tensor, compression: float = 0.3, floor: float = 1e-3) -> Tensor:
    """The error of the speech that `gains` (B, T, F) let through, in compressed magnitudes (Wilson et al. 2018).

    `mask_error` hears only the loud bins. This also hears the noise in a pause, and a faint talker.
    """
    magnitude = power(mixture).sqrt()
    magnitude = magnitude + floor * magnitude.mean() + 1e-12
    in_phase = (sources.sum(1) * mixture.conj()).real
    wanted = (in_phase / magnitude.square()).clamp(0, 1)  # the phase-sensitive mask
    weights = magnitude ** (2 * compression) * (power(mixture) > 0)
    error = (gains + floor) ** compression - (wanted + floor) ** compression  # without a floor, 0 is infinitely steep
    return (weights * error.square()).sum() / (weights.sum() + 1e-12)


def heard_energy(mixture: Tensor, sources: Tensor, gains: Tensor | None) -> Tensor:
    """(B·K, T, F): each source's share of the power that `gains` leave, with the rests of noise that it has in use."""
    energy = power(sources)
    shares = energy / (energy.sum(1, keepdim=True) + 1e-20)
    return (shares * speech_magnitude(mixture, gains)[:, None].square()).flatten(0, 1)


def voiceprint_loss(prints: Tensor, n_parts: int = 3, sharpness: float = 10.0, heard_share: float = 0.2) -> Tensor:
    """InfoNCE on `Voiceprints` (sources, T, DIM): each part of a source must pick out its others.

    It needs no speaker labels. Parts that are nearly silent are left out. The rivals are the batch's own: against a
    memory of earlier batches, a new network learns to move all voices together, away from where they were.
    """
    sums = torch.stack([part.sum(1) for part in prints.tensor_split(n_parts, 1)], 1).flatten(0, 1)  # (parts, DIM)
    lengths = sums.detach().norm(dim=1)
    is_heard = lengths > heard_share * lengths.mean()
    source = torch.arange(len(sums), device=sums.device) // n_parts
    both_heard = is_heard & is_heard[:, None]
    is_rival = both_heard & (source != source[:, None])
    is_partner = (both_heard & ~is_rival).fill_diagonal_(False)

    parts = F.normalize(sums, dim=1)
    logits = sharpness * parts @ parts.T
    rivals = logits.where(is_rival, -2 * sharpness).logsumexp(1, keepdim=True)  # finite, if there is none
    return (F.softplus(rivals - logits) * is_partner).sum() / is_partner.sum().clamp(min=1)


def solo_loss(solo_logits: Tensor, sources: Tensor, reach: int = 6, ratio: float = 100) -> Tensor:
    """The cross-entropy of (B, T) logits that say whether only one of the `sources` (B, K, T, F) sounds near a frame.

    Near is within `reach` frames, 0.15 s in the small preset. A source is alone if it has `ratio` times the energy of
    all the others. Frames count by their loudness, so silence and padding count for nothing.
    """
    energy = power(sources).sum(3)  # (B, K, T)
    nearby = F.avg_pool1d(energy, 2 * reach + 1, stride=1, padding=reach)
    strongest = nearby.amax(1)
    others = nearby.sum(1) - strongest
    is_solo = strongest > ratio * others
    loudness = energy.sum(1).sqrt()
    weights = loudness / (loudness.sum() + 1e-12)
    return F.binary_cross_entropy_with_logits(solo_logits, is_solo.to(energy), weights, reduction="sum")
