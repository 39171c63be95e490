"""Read, write and resample audio. Waves are float32 numpy arrays, (samples,) or (samples, channels)."""

from .pipes import read_pipe as read_pipe
from .reading import BLOCK_SAMPLES as BLOCK_SAMPLES
from .reading import ENDINGS as ENDINGS
from .reading import blocks as blocks
from .reading import is_audio as is_audio
from .reading import read
from .reading import read_span as read_span
from .reading import sample_rate as sample_rate
from .resampling import Resampler, resample
from .resampling import resampled as resampled
from .waves import MAX_CHANNELS as MAX_CHANNELS
from .waves import MAX_RATE_HZ as MAX_RATE_HZ
from .waves import MIN_RATE_HZ as MIN_RATE_HZ
from .waves import as_rate as as_rate
from .waves import as_wave as as_wave
from .waves import check_format as check_format
from .waves import mono as mono
from .waves import mono_stream as mono_stream
from .waves import windows as windows
from .writing import output_format as output_format
from .writing import replacing as replacing
from .writing import write
from .writing import write_channels as write_channels
from .writing import write_stream as write_stream

__all__ = ["Resampler", "read", "resample", "write"]
