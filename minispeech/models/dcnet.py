"""Deep clustering: an embedding for each time-frequency bin, its losses, and the k-means that makes masks of it.

Hershey, Chen, Le Roux and Watanabe 2016, "Deep clustering: discriminative embeddings for segmentation and separation".
A recurrent network gives each bin of a mixture a unit vector, so that bins with the same loudest speaker lie together.
Clusters of the vectors are then the speakers' masks. That is `DCNet` with its defaults, `affinity_loss` and `cluster`.

Departures:
- Features are standardised inside the model, with the buffers `mean` and `std`.
- `affinity_loss` is divided by the number of active bins, and the bins are not weighted by the size of their class.
- `cluster` works on the unit sphere, assigns quiet bins too, and gives soft masks unless asked for hard ones.

Variants follow the paper's method in this file. They are off by default, and train_dcnet.py's `small` preset uses them:
- `whitened_loss` (Wang, Le Roux and Hershey 2018), and `kmeans_loss`, which trains through the clustering (after
  Isik et al. 2016).
- `residual` stacks pre-norm residual recurrent layers on a linear input layer.
- `pitches` puts `Harmonics`, convolutions over candidate pitches, before and after those layers.
- `denoise` adds `SpeechGain`, which says how much of each bin is speech, so that noise can go to no speaker.
- `find_solos` adds a layer that says in which frames one person talks alone. `solo_loss` trains it.

Axes: B batch, T frames, F bins, N = T·F, D embedding width, K speakers, P candidate pitches, C their channels.

>>> model = DCNet(**PRESETS["small"])
>>> sources = torch.randn(2, 2, 20, 129, dtype=torch.cfloat)  # (B, K, T, F)
>>> mixture = sources.sum(1)
>>> embeddings = model(mixture.abs().log())
>>> classic = affinity_loss(embeddings, sources.abs().argmax(1), torch.ones(2, 20, 129))
>>> kmeans_loss(embeddings, mixture, sources).backward()
>>> tuple(cluster(embeddings[0].detach(), torch.ones(20 * 129), n_speakers=2).shape)
(2, 2580)
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

__all__ = [
    "PRESETS",
    "DCNet",
    "Heads",
    "affinity_loss",
    "classic_loss",
    "cluster",
    "kmeans_loss",
    "solo_loss",
    "whitened_loss",
]

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(hidden=64, layers=1, embedding_dim=6, dropout=0.0, activation="none", residual=True, pitches=64),
    "paper": {},
}
RNNS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
ACTIVATIONS = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "none": nn.Identity}

ACTIVE_RANGE_DB = 40  # a bin further below the mixture's loudest is silence, and belongs to nobody
MASK_SHARPNESS = 6.0  # of soft masks: the logit of a bin that lies on a centre
CLUSTER_POINTS = 3000  # the bins that k-means draws
CLUSTER_STARTS = 4
CLUSTER_ITERATIONS = 12


class Heads(NamedTuple):
    """All that `DCNet` predicts."""

    embeddings: Tensor  # (B, N, D), of unit length
    gains: Tensor | None  # (B, T, F), with `denoise`: each bin's share of speech
    solo_logits: Tensor | None  # (B, T), with `find_solos`: whether one person talks alone round each frame


# The paper's method.


class DCNet(nn.Module):
    """Log magnitudes in, a unit vector for each bin out. The defaults are the paper's sizes."""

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
        residual: bool = False,
        pitches: int = 0,  # candidates in `Harmonics`, which needs `residual` and a mean power near 1; 0 is off
        pitch_channels: int = 16,
        rate: int = 8000,  # of the audio, in Hz; only `pitches` needs it
        *,
        band_widths: Sequence[int] = (),  # the STFT bins in each of the `n_bins`, if not 1; only `pitches` needs it
        denoise: bool = False,
        find_solos: bool = False,
    ) -> None:
        super().__init__()
        if rnn not in RNNS or activation not in ACTIVATIONS:
            raise ValueError(f"rnn is one of {', '.join(RNNS)}; activation is one of {', '.join(ACTIVATIONS)}")
        if pitches and not residual:
            raise ValueError("pitches needs residual")
        if band_widths and len(band_widths) != n_bins:
            raise ValueError(f"band_widths has {len(band_widths)} entries, but n_bins is {n_bins}")
        self.residual = residual
        width = 2 * hidden if bidirectional else hidden
        options = dict[str, Any](batch_first=True, bidirectional=bidirectional)

        self.register_buffer("mean", torch.zeros(n_bins))
        self.register_buffer("std", torch.ones(n_bins))
        if not residual:
            self.rnn = RNNS[rnn](n_bins, hidden, layers, dropout=dropout if layers > 1 else 0.0, **options)
        else:
            self.input = nn.Linear(n_bins, width)
            self.rnns = nn.ModuleList(RNNS[rnn](width, hidden, **options) for _ in range(layers))
            self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers + 1))
        self.dropout = nn.Dropout(dropout)
        self.harmonics = None
        if not pitches:
            self.embed = nn.Linear(width, n_bins * embedding_dim)
        else:
            self.harmonics = Harmonics(band_widths or [1] * n_bins, rate, pitches, pitch_channels, width, embedding_dim)
        self.activation = ACTIVATIONS[activation]()
        self.gain = SpeechGain(width, n_bins) if denoise else None
        self.solo = nn.Linear(width, 1) if find_solos else None

    def forward(
        self, features: Tensor | PackedSequence, lengths: Tensor | None = None, *, all_heads: bool = False
    ) -> Tensor | Heads:
        """Log magnitudes (B, T, F), (T, F) or packed -> unit embeddings (B, N, D). No frame past `lengths` is heard.

        With `all_heads`, the embeddings come in `Heads`, beside what the variants predict.
        """
        if isinstance(features, PackedSequence):
            features, lengths = pad_packed_sequence(features, batch_first=True)
        if features.ndim != 3:
            features = features.reshape(-1, *features.shape[-2:])  # (B, T, F)
        x = (features - self.mean) / self.std

        # The vectors are held as (B, D, N), since sums over a short last axis are several times slower.
        if self.harmonics is None:
            context, vectors = self._recurrent_network(x, lengths)
        else:
            context, vectors = self._pitch_network(self.harmonics, features, x, lengths)
        vectors = at_least_float32(self.activation(vectors))
        squared_norms = (vectors * vectors).sum(1, keepdim=True) + 1e-24  # (B, 1, N)
        embeddings = (vectors * squared_norms.rsqrt()).mT  # (B, N, D)

        if not all_heads:
            return embeddings
        gains = None if self.gain is None else self.gain(context, x, squared_norms.view_as(x))
        solo_logits = None if self.solo is None else at_least_float32(self.solo(context)[..., 0])
        return Heads(embeddings, gains, solo_logits)

    def _recurrent_network(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The paper's: recurrent layers give a context (B, T, width), and a linear layer the vectors (B, D, N)."""
        if not self.residual:
            context = self.dropout(recur(self.rnn, x, lengths))
        else:
            context = self._residual_layers(self.input(x), lengths)
        vectors = self.embed(context).unflatten(2, (x.shape[2], -1))  # (B, T, F, D)
        return context, vectors.flatten(1, 2).mT.contiguous()

    def _pitch_network(
        self, harmonics: "Harmonics", features: Tensor, x: Tensor, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The variant: the same two results, with the pitch grid before and after the recurrent layers."""
        is_real = None  # as opposed to padding
        if lengths is not None:
            frames = torch.arange(x.shape[1], device=x.device)
            is_real = (frames < lengths.to(x.device)[:, None])[..., None, None]  # (B, T, 1, 1)

        def recurrence(summary: Tensor) -> Tensor:
            return self._residual_layers(self.input(x) + summary, lengths)

        context, vectors = harmonics(features, recurrence, is_real)
        return context, vectors.flatten(2)  # (B, D, T, F) -> (B, D, N)

    def _residual_layers(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        for rnn, norm in zip(self.rnns, self.norms, strict=False):  # the last norm is for the output
            x = x + self.dropout(recur(rnn, norm(x), lengths))
        return self.norms[-1](x)


def recur(rnn: nn.Module, x: Tensor, lengths: Tensor | None) -> Tensor:
    """Run a recurrent layer over (B, T, width). Packing keeps the padding out of the backward direction."""
    if lengths is None:
        return rnn(x)[0]
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    outputs, _ = rnn(packed)
    return pad_packed_sequence(outputs, batch_first=True, total_length=x.shape[1])[0]


def at_least_float32(x: Tensor) -> Tensor:
    """Half precision is too coarse for sums over thousands of bins."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def power(spectrum: Tensor) -> Tensor:
    """|z|² of a complex tensor, without the square root that `abs` takes."""
    return torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)


def loudest(sources: Tensor) -> Tensor:
    """The labels: complex spectra (..., K, T, F) -> each bin's loudest speaker (..., T, F)."""
    return power(sources).max(-3).indices


def bin_weights(mixture: Tensor, loss: str, gains: Tensor | None = None) -> Tensor:
    """How much each bin of a complex spectrum (..., T, F) counts, in the `loss` and in k-means afterwards.

    For the "classic" loss that is 1 for an active bin and 0 for a silent one; for any other it is the magnitude.
    With `gains`, only the speech in a bin counts.
    """
    magnitude = power(mixture).sqrt()
    if gains is not None:
        magnitude = magnitude * gains.detach()
    if loss != "classic":
        return magnitude
    threshold = magnitude.amax((-2, -1), keepdim=True) / 10 ** (ACTIVE_RANGE_DB / 20)
    return (magnitude > threshold).to(magnitude.dtype)


def moments(
    embeddings: Tensor, target_index: Tensor, weights: Tensor, n_speakers: int
) -> tuple[Tensor, Tensor, Tensor]:
    """VᵀWV (B, D, D), VᵀWY (B, D, K) and the diagonal of YᵀWY (B, K), which is all of it that is not zero.

    V (N, D) holds the embeddings, Y (N, K) the labels as one-hot rows, and the diagonal W the bins' weights.
    """
    if target_index.shape != weights.shape or target_index.numel() != embeddings[..., 0].numel():
        raise ValueError(
            f"targets {tuple(target_index.shape)} and weights {tuple(weights.shape)} do not fit embeddings "
            f"{tuple(embeddings.shape)}"
        )
    if n_speakers <= 0:
        n_speakers = int(target_index.max()) + 1
    v = at_least_float32(embeddings)
    w = weights.reshape(len(v), 1, -1).to(v.dtype)  # (B, 1, N)
    y = one_hot(target_index.reshape(len(v), -1), n_speakers, v.dtype).mT  # (B, N, K)
    with torch.autocast(v.device.type, enabled=False):
        weighted = v.mT * w  # VᵀW (B, D, N)
        return weighted @ v, weighted @ y, (w @ y)[:, 0]


def one_hot(index: Tensor, n_speakers: int, dtype: torch.dtype) -> Tensor:
    """(B, N) -> (B, K, N)."""
    zeros = index.new_zeros(len(index), n_speakers, index.shape[1], dtype=dtype)
    return zeros.scatter(1, index[:, None], 1)


def affinity_loss(embeddings: Tensor, target_index: Tensor, vad_mask: Tensor, n_speakers: int = -1) -> Tensor:
    """‖VVᵀ - YYᵀ‖² over the active bins, divided by their number. Targets and mask are (B, T, F) or (T, F).

    This is the paper's cost (eq. 1): two bins' vectors should have a product of 1 if they have the same loudest
    speaker, and else of 0. It expands to ‖VᵀV‖² - 2‖VᵀY‖² + ‖YᵀY‖², so nothing N × N is formed. If the mask holds
    other weights than 0 and 1, each pair of bins counts by the product of theirs.
    """
    vv, vy, yy = moments(embeddings, target_index, vad_mask, n_speakers)
    cost = vv.square().sum() - 2 * vy.square().sum() + yy.square().sum()
    n_active = yy.sum().clamp(min=1)
    return cost / n_active


def classic_loss(embeddings: Tensor, mixture: Tensor, sources: Tensor, *, gains: Tensor | None = None) -> Tensor:
    """`affinity_loss` from the complex spectra `mixture` (B, T, F) and `sources` (B, K, T, F), zero on padding.

    The paper has no `gains`. If they are given, they learn to take all the speech, and nothing else, from the mixture.
    The affinity loss is far the larger term, so it alone shapes the layers that the two share.
    """
    active = bin_weights(mixture, "classic", gains)
    loss = affinity_loss(embeddings, loudest(sources), active, n_speakers=sources.shape[1])
    if gains is None:
        return loss
    return loss + mask_error(gains[:, None], mixture, sources.sum(1, keepdim=True)).mean()


@torch.no_grad()
def cluster(embeddings: Tensor, weights: Tensor, n_speakers: int, hard: bool = False, seed: int = 0) -> Tensor:
    """Unit embeddings (N, D) with weights (N,) -> masks (K, N) that sum to 1, by k-means on the sphere.

    A `hard` mask gives each bin to its nearest centre alone.
    """
    centres = find_centres(embeddings, weights, n_speakers, seed)
    logits = mask_logits(embeddings, centres)  # (K, N)
    if hard:
        return F.one_hot(logits.max(0).indices, n_speakers).T.to(embeddings.dtype)
    return logits.softmax(0)


def find_centres(embeddings: Tensor, weights: Tensor, n_speakers: int, seed: int) -> Tensor:
    """Unit centres (K, D), on the CPU so that a seed gives the same draws on any device.

    Several starts of k-means run side by side, on bins drawn in proportion to their weight. The tightest wins.
    """
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.multinomial(weights.cpu() + 1e-20, CLUSTER_POINTS, replacement=True, generator=generator)
    points = embeddings.cpu()[drawn]  # (points, D)

    # k-means++: a point becomes the next centre with a chance that grows with its distance from the nearest so far.
    centres = points[:CLUSTER_STARTS, None]  # (starts, 1, D)
    for _ in range(1, n_speakers):
        distances = 1 - (centres @ points.T).amax(1)  # (starts, points)
        chosen = torch.multinomial(distances.clamp(min=1e-12), 1, generator=generator)
        centres = torch.cat([centres, points[chosen]], 1)

    for _ in range(CLUSTER_ITERATIONS):
        nearest = (centres @ points.T).max(1).indices  # (starts, points): the assignment step
        members = one_hot(nearest, n_speakers, points.dtype)  # (starts, K, points)
        centres = F.normalize(members @ points + 1e-6 * centres, dim=2)  # the update step; an empty cluster stays put

    tightness = (centres @ points.T).amax(1).sum(1)  # (starts,)
    return centres[tightness.argmax()].to(embeddings)


def mask_logits(embeddings: Tensor, centres: Tensor) -> Tensor:
    """(..., N, D) and (..., K, D) -> (..., K, N), whose softmax over the speakers is the soft masks."""
    return (MASK_SHARPNESS * centres) @ embeddings.mT


# Variants: other losses.

RIDGE = 1e-4  # keeps VᵀV invertible when the embeddings use fewer than D directions
WHITENED_WEIGHT = 0.1  # in `kmeans_loss`, whose mask error gives little gradient at first
KMEANS_SHARPNESS = 20.0  # of the soft assignments inside `kmeans_loss`
KMEANS_ITERATIONS = 4
ERROR_FLOOR = 1e-3  # of the mixture's energy, so that a silent source cannot outweigh the rest
SOLO_REACH = 25  # frames on each side; 0.6 s in the small preset
SOLO_RANGE_DB = 20  # all the others together lie this far below someone who talks alone


def whitened_loss(embeddings: Tensor, target_index: Tensor, weights: Tensor, n_speakers: int = -1) -> Tensor:
    """K - tr((VᵀV)⁻¹ VᵀY (YᵀY)⁻¹ YᵀV) with weighted bins: summed over speakers, what no linear map of V explains.

    This is the whitened k-means loss of Wang et al. 2018, with the speakers who are present in place of their D.
    """
    vv, vy, yy = moments(embeddings, target_index, weights, n_speakers)
    total = yy.sum(1)[:, None, None] + 1e-12  # of the weights, so that the ridge does not depend on the level
    identity = torch.eye(vv.shape[1], dtype=vv.dtype, device=vv.device)
    with torch.autocast(vv.device.type, enabled=False):
        # An inverse rather than `solve`, which Apple's GPUs lack. The `_ex` form does not wait for the device.
        inverse, _ = torch.linalg.inv_ex(vv / total + RIDGE * identity)
        regression = inverse @ (vy / total)  # (VᵀV)⁻¹ VᵀY (B, D, K)
    class_means = vy / yy[:, None].clamp(min=1e-12)  # VᵀY (YᵀY)⁻¹ (B, D, K)
    explained = (regression * class_means).sum((1, 2))  # the trace
    n_present = (yy > 0).sum(1)
    return (n_present - explained).mean()


def kmeans_loss(
    embeddings: Tensor, mixture: Tensor, sources: Tensor, *, gains: Tensor | None = None, skip_solos: bool = False
) -> Tensor:
    """The error, in bels, of the masks that k-means gives, plus a tenth of `whitened_loss` to get it started.

    `mixture` (B, T, F) and `sources` (B, K, T, F) are complex spectra, zero on padding. K-means starts from the
    true speakers and drifts to the clusters that the embeddings really have, so the order needs no search.
    The masks are multiplied by `gains` (B, T, F), which so learn to leave out what is in no source. With `skip_solos`,
    a mixture in which only one source sounds adds no error, since k-means can only cut that voice in pieces.
    """
    n_speakers = sources.shape[1]
    v = at_least_float32(embeddings)
    labels = loudest(sources)
    weights = bin_weights(mixture, "kmeans", gains)
    w = weights.flatten(1)[:, None].to(v.dtype)  # (B, 1, N)

    with torch.autocast(v.device.type, enabled=False):
        # The iterations only find the members, and pass no gradient.
        points = v.detach()
        members = one_hot(labels.flatten(1), n_speakers, v.dtype)  # (B, K, N)
        for _ in range(KMEANS_ITERATIONS):
            centres = F.normalize((members * w) @ points, dim=2)  # (B, K, D): the update step
            members = ((KMEANS_SHARPNESS * centres) @ points.mT).softmax(1)  # the soft assignment
        # The last update is written (D, N) @ (N, K), so that the gradient has the layout of `DCNet`'s vectors.
        centres = F.normalize(v.mT @ (members * w).mT, dim=1).mT
        masks = mask_logits(v, centres).softmax(1).view(sources.shape)
    if gains is not None:
        masks = masks * gains[:, None]
    bels = mask_error(masks, mixture, sources)  # (B,)
    if skip_solos:
        n_sounding = (power(sources).sum((2, 3)) > 0).sum(1)
        bels = bels.where(n_sounding > 1, 0)
    return bels.mean() + WHITENED_WEIGHT * whitened_loss(v, labels, weights, n_speakers)


def mask_error(masks: Tensor, mixture: Tensor, sources: Tensor) -> Tensor:
    """log₁₀(‖m·x - s‖² / ‖s‖²), averaged over the sources s (B, K, T, F) of each mixture x (B, T, F) -> (B,).

    The error is complex, so the best mask m is the phase-sensitive one (Erdogan et al. 2015).
    """
    x = mixture[:, None]
    mixture_power = power(x)
    cross = sources.real * x.real + sources.imag * x.imag  # Re(s·x̄)
    energy = power(sources).sum((2, 3))  # (B, K)
    # ‖m·x - s‖² = ‖s‖² + Σ m·(m·|x|² - 2 Re(s·x̄)), which needs no gradient through complex numbers.
    error = energy + (masks * (masks * mixture_power - 2 * cross)).sum((2, 3))
    floor = ERROR_FLOOR * mixture_power.sum((2, 3)) + 1e-12
    return ((error + floor) / (energy + floor)).log10().mean(1)


def solo_loss(solo_logits: Tensor, sources: Tensor) -> Tensor:
    """The cross-entropy of (B, T) logits that say whether only one of the `sources` (B, K, T, F) sounds near a frame.

    Frames count by their loudness, so silence and padding count for nothing.
    """
    energy = power(sources).sum(3)  # (B, K, T)
    nearby = F.avg_pool1d(energy, 2 * SOLO_REACH + 1, stride=1, padding=SOLO_REACH)
    strongest = nearby.amax(1)
    others = nearby.sum(1) - strongest
    is_solo = others < strongest / 10 ** (SOLO_RANGE_DB / 10)
    errors = F.binary_cross_entropy_with_logits(solo_logits, is_solo.to(solo_logits.dtype), reduction="none")
    loudness = energy.sum(1).sqrt()
    return (errors * loudness).sum() / (loudness.sum() + 1e-12)


# Variants: other layers.


class Harmonics(nn.Module):
    """The spectrum as candidate pitches see it. One small kernel then serves every voice, high or low.

    `read` probes each candidate's harmonics and the valleys between them. `write` gives each candidate and each
    broad band a vector, and spreads those over the bins through learnt combs and triangles.
    """

    gather: Tensor
    LOW_HZ = 62
    HIGH_HZ = 380
    PROBES = 16  # one at every half of a harmonic
    BANDS = 24
    CONVS = 2  # in `read`, and as many in `write`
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
        shapes = torch.cat([combs(stft_hz, f0_hz) @ average, triangles(hz, self.BANDS, rate)])  # (P + bands, F)

        self.register_buffer("gather", interpolation(hz, probes_hz.flatten()), persistent=False)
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

    def forward(
        self, features: Tensor, recurrence: Callable[[Tensor], Tensor], is_real: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Read the grid, let the `recurrence` follow its summary through time, and write the vectors."""
        grid, summary = self.read(features, is_real)
        context = recurrence(summary)
        return context, self.write(grid, context, is_real)

    def read(self, features: Tensor, is_real: Tensor | None) -> tuple[Tensor, Tensor]:
        """Log magnitudes (B, T, F) -> the grid (B, T, P, C), and its summary (B, T, width)."""
        loudness = 2 * torch.exp(self.COMPRESSION * features) - 1.5  # about zero mean and unit spread
        probes = (loudness @ self.gather).unflatten(2, (-1, self.PROBES))  # (B, T, P, probes)
        grid = self.input(probes) + self.positions
        grid = convolve(list(self.convs)[: self.CONVS], grid, is_real)
        summary = self.summary(self.narrow(grid).relu().flatten(2))
        return grid, summary

    def write(self, grid: Tensor, context: Tensor, is_real: Tensor | None) -> Tensor:
        """The grid and the recurrent layers' output (B, T, width) -> vectors (B, D, T, F)."""
        voices = self.to_pitches(context).unflatten(2, (grid.shape[2], -1))  # (B, T, P, D): whose each pitch would be
        grid = convolve(list(self.convs)[self.CONVS :], grid + self.widen(voices), is_real)
        pitch_vectors = voices * self.gate(grid).relu() + self.own(grid)  # the gate opens where that pitch sounds
        band_vectors = self.to_bands(context).unflatten(2, (self.BANDS, -1))  # (B, T, bands, D), for unvoiced sounds
        vectors = torch.cat([pitch_vectors, band_vectors], 2).permute(0, 3, 1, 2)  # (B, D, T, P + bands)
        return vectors.contiguous() @ self.spread


def convolve(convs: Iterable[nn.Module], grid: Tensor, is_real: Tensor | None) -> Tensor:
    """Residual convolutions over time and pitch of (B, T, P, C). Padding is heard as zeros, like the edges."""
    for conv in convs:
        heard = grid.relu() if is_real is None else grid.relu() * is_real
        change = conv(heard.permute(0, 3, 1, 2))  # (B, C, T, P), with the channels still last in memory
        grid = grid + change.permute(0, 2, 3, 1)
    return grid


def interpolation(hz: Tensor, wanted_hz: Tensor) -> Tensor:
    """The matrix (F, wanted) that reads a spectrum between its bins, along straight lines."""
    gaps = hz.diff()
    gap_below = torch.cat([gaps[:1], gaps])[:, None]
    gap_above = torch.cat([gaps, gaps[-1:]])[:, None]
    offset = wanted_hz - hz[:, None]  # (F, wanted)
    distance = torch.where(offset < 0, -offset / gap_below, offset / gap_above)  # 1 at the neighbouring bins
    return (1 - distance).clamp(min=0)


def combs(hz: Tensor, f0_hz: Tensor, height: float = 0.3, fading_harmonics: float = 12) -> Tensor:
    """(P, bins): a ripple for each pitch, with a crest on each harmonic, fading as the harmonics grow less sure."""
    harmonic = hz / f0_hz
    ripple = height * torch.cos(2 * math.pi * harmonic) * torch.exp(-harmonic / fading_harmonics)
    return ripple.where(hz > f0_hz / 2, 0)


def triangles(hz: Tensor, count: int, rate: int, corner_hz: float = 500) -> Tensor:
    """(count, F): overlapping bands, evenly spaced on a scale that is linear below the corner and logarithmic above."""
    position = (count - 1) * torch.log1p(hz / corner_hz) / math.log1p(rate / 2 / corner_hz)
    distance = (position - torch.arange(count)[:, None]).abs()
    return (1 - distance).clamp(min=0)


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
        log_lengths = squared_norms.log() / 2
        logits = log_lengths + self.from_context(context) + self.from_level * x
        return torch.sigmoid(logits + self.FIRST_LOGIT)
