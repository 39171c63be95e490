"""Train text to speech for one voice or many, on audio with transcripts: FastSpeech 2, DiffSpeech or Tacotron 2."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from minispeech import audio, flags
from minispeech.data import tts
from minispeech.data.clips import Clips
from minispeech.data.reading import TranscriptCheck, cut_readings
from minispeech.data.tts import SentenceBatch, SentenceBatches
from minispeech.errors import InputError, clean_exit, warn
from minispeech.features import MELS, MelSettings
from minispeech.models import diffspeech, tacotron
from minispeech.models.diffspeech import DiffSpeech, FastSpeech
from minispeech.models.tacotron import Tacotron2
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.text import Tokenizer
from minispeech.text.lexicon import read_lexicon
from minispeech.trainer import Trainer, cannot_resume
from minispeech.vocode import choose_vocoder

Model = FastSpeech | Tacotron2
MODELS = {
    "fastspeech": (FastSpeech, diffspeech.FASTSPEECH_PRESETS),
    "diffspeech": (DiffSpeech, diffspeech.PRESETS),
    "tacotron": (Tacotron2, tacotron.PRESETS),
}

# Each preset's defaults for the flags. Its model's sizes are in the model's own file.
SMALL = dict(
    features="16k",
    steps=6000,
    batch_frames=1800,
    optimizer="soap",
    beta2=0.98,
    lr=3e-3,
    weight_decay=0.1,
    validate_every=500,
)
NATSPEECH = dict(
    features="natspeech",
    steps=104_000,
    batch_frames=40_000,
    optimizer="adamw",
    beta2=0.98,
    lr=5e-4,
    warmup_steps=4000,
    decay="step",
    decay_every=150_000,  # beyond the first stage's end, so that its rate is constant
    validate_every=2000,
)
RECIPES = {
    "fastspeech small": SMALL,
    "diffspeech small": SMALL,
    "tacotron small": SMALL,
    "fastspeech paper": NATSPEECH,
    "diffspeech paper": dict(
        NATSPEECH, steps=260_000, diffusion_share=0.6, diffusion_lr=1e-3, diffusion_decay_every=50_000
    ),
    "tacotron paper": dict(
        features="ttslearn",
        steps=100_000,
        batch_frames=16_000,
        lr=5e-4,
        eps=1e-6,
        warmup_steps=0,
        decay="step",
        validate_every=2000,
    ),
    # Minutes of speech are learnt by heart within a few hundred updates, and the voice is then the worse for it.
    "init": dict(steps=400, optimizer="adamw", lr=1e-4, diffusion_lr=1e-3, warmup_steps=10, validate_every=100),
}
DEPARTURES = {
    "fastspeech small": "convolutions for self-attention, a learnt aligner, log F0 for wavelets, no energy, and SOAP",
    "diffspeech small": "convolutions for self-attention, a learnt aligner, a guided residual denoiser, and SOAP",
    "tacotron small": "hard monotonic attention led by an aligner, an L1 loss, two frames a step, and SOAP",
    "fastspeech paper": "a learnt aligner, log F0 for wavelets, and no energy predictor",
    "diffspeech paper": "a learnt aligner, log F0 for wavelets, a fixed shallow step, and an L1 loss on the noise",
    "tacotron paper": "a guided-attention loss, two frames a step, and a speaker embedding",
}
MIN_LONGEST_TEXT = 20  # symbols: a corpus of single words must not make synthesis cut its text inside words
UNALIGNED_SCORE = 0.4  # an alignment score under this, after a quarter of the budget, earns a warning
FEW_SECONDS = 1200  # of speech: too little to learn a language from


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="mel_error")
    add = parser.add_argument
    add("--model", choices=MODELS, default="fastspeech", help="the architecture; --init brings its own")
    add("--language", metavar="CODE", help="such as en-us: learn from espeak-ng's phonemes (default: characters)")

    add = parser.add_argument_group("text to speech").add_argument
    add("--features", choices=MELS, help="mel settings; hifigan suits the public 22.05 kHz vocoder")
    add("--phonemes", action="store_true", help="transcripts are space-separated phonemes (default: characters)")
    add("--lexicon", type=Path, metavar="FILE", help="lines of a word and how to say it (default: none)")
    add("--check-text", action=argparse.BooleanOptionalAction, default=True, help="leave out wrong transcripts")
    add("--batch-frames", type=flags.COUNT, help="mel frames in a batch, padding included")

    add = parser.add_argument_group("DiffSpeech's second stage, which trains DiffNet alone").add_argument
    add("--diffusion-share", type=flags.number(float, 0, 0.99, above=True), default=0.2, help="of the budget")
    add("--diffusion-lr", type=flags.POSITIVE, help="its peak rate (default: --lr, or 0.001 for paper and --init)")
    add(
        "--diffusion-decay-every",
        type=flags.COUNT,
        metavar="STEPS",
        help="its own updates between drops of --decay step (default: --decay-every, or 50000 for paper)",
    )
    return flags.parse(parser, argv, "tts", RECIPES, inherited=["features"])


def prepare(args: argparse.Namespace, run: Run) -> tuple[Clips, Clips, MelSettings, Tokenizer]:
    """The training and validation clips, and how their audio and text are read. Inherited weights keep their ways."""
    corpus, valid_corpus = run.corpora()
    is_dump = "Tacotron dump" in corpus.layouts  # ttslearn's mels and phonemes, with no audio
    if is_dump:
        if args.model != "tacotron":
            raise InputError(f"{corpus.root}: a dump of mels has no pitch; give the audio, or add --model tacotron")
        if args.features != "ttslearn" and (run.start or "features" in args.typed):
            raise InputError(f"{corpus.root}: holds ttslearn's mels, not --features {args.features}; give the audio")
        args.features = args.settled["features"] = "ttslearn"  # which a run that starts from this one inherits
    settings = MELS[args.features]
    lexicon = args.lexicon and read_lexicon(args.lexicon)
    tokenizer = Tokenizer.from_config(
        run.inherited, phonemes=args.phonemes or is_dump, language=args.language, lexicon=lexicon
    )

    corpus = cut_readings(corpus, tokenizer, args.out / "cuts.jsonl")
    check = TranscriptCheck(corpus, tokenizer) if args.check_text else None
    clips = tts.load(corpus, settings, tokenizer, args.cache, check)
    given = tts.load(valid_corpus, settings, tokenizer, args.cache, check) if valid_corpus else None
    train, valid = tts.split(clips, given)
    texts = [u.text for u in (train + valid).utterances]
    if run.resuming:
        if tokenizer.config()["lexicon"] != run.inherited["lexicon"]:  # best.pt would not get the new words
            raise cannot_resume(args.out, ["--lexicon has changed"])
        tokenizer.restore(run.inherited)
    else:
        for warning in tokenizer.learn(texts, inherited=run.inherited):
            warn(warning)
    if not run.start and clips.seconds.sum() < FEW_SECONDS and " the " in " ".join(texts).lower():
        warn("under 20 minutes of English teach little by themselves; --init shipped gives a much better voice")
    return train, valid, settings, tokenizer


def two_stage_schedule(
    args: argparse.Namespace, run: Run, first_stage_steps: Callable[[], int]
) -> Callable[[int, float], float]:
    """Each of DiffSpeech's stages has a decay of its own. `first_stage_steps()` counts those taken so far."""
    boundary = 1 - args.diffusion_share
    first = run.schedule()
    second = run.schedule(warmup_steps=0, every_steps=args.diffusion_decay_every or args.decay_every)
    second_peak = (args.diffusion_lr or args.lr) / args.lr

    def multiplier(step: int, spent: float) -> float:
        own_steps = step - first_stage_steps()
        if spent < boundary and own_steps <= 0:
            return first(step, spent / boundary)
        # A run that is given a larger budget stays in the second stage, though it is back before the boundary.
        own_spent = spent / boundary if spent < boundary else (spent - boundary) / args.diffusion_share
        return second_peak * second(own_steps, own_spent)

    return multiplier


def forward(model: Model, batch: SentenceBatch, **options: Any) -> tuple[dict[str, Tensor], Tensor]:
    """With the recording as the teacher: the terms of the loss, and the alignment (B, decoder steps, N)."""
    tokens, token_lengths, mels, mel_lengths, stops, speakers, f0_hz, gap_tokens = batch
    if isinstance(model, Tacotron2):
        losses, prediction = model(tokens, token_lengths, mels, mel_lengths, stops, speakers)
        return losses, prediction.attention
    losses, speech = model(tokens, token_lengths, mels, mel_lengths, f0_hz, speakers, gap_tokens, **options)
    return losses, F.one_hot(speech.path, tokens.shape[1]).float()


def save_sample(trainer: Trainer, model: Model, batch: SentenceBatch, alignment: Tensor, settings: MelSettings) -> None:
    """Speak the batch's first sentence with no teacher, and draw it under the recording and its alignment."""
    mels, *_ = model.generate(batch.tokens[:1], batch.token_lengths[:1], batch.speakers[:1])
    mel = mels[0].cpu().nan_to_num()  # a wild sample must not end the run
    wave = choose_vocoder(None, settings, sharpen=not getattr(model, "guidance", 0))(mel)
    n_frames = batch.mel_lengths[0]
    n_steps = n_frames * alignment.shape[1] // batch.mels.shape[1]  # Tacotron makes several frames a step
    unpadded = batch.mels[0, :n_frames], alignment[0, :n_steps, : batch.token_lengths[0]]
    with trainer.samples() as folder:
        path = folder / f"{trainer.steps_done:08d}.wav"
        audio.write(path, wave.clip(-1, 1), settings.rate)
        save_picture(path.with_suffix(".png"), *unpadded, mel)


def validate(trainer: Trainer, model: Model, valid_set: SentenceBatches, settings: MelSettings) -> dict[str, Any]:
    """The losses on the held-out sentences, and how well text and audio align."""
    rows = []
    for index, batch in enumerate(trainer.held_out(valid_set)):
        losses, alignment = forward(model, batch)
        # mel_error picks best.pt. The second stage leaves the smooth mel as it is, so DiffNet's error counts too.
        scores = dict(loss=sum(losses.values()), mel_error=losses["mel"] + losses.get("diffusion", 0), **losses)
        scores["alignment"] = tacotron.alignment_score(alignment, batch.token_lengths, batch.mel_lengths // valid_set.r)
        rows.append((batch.mel_lengths.sum(), scores))
        if index == 0 and trainer.is_writer:
            save_sample(trainer, model, batch, alignment, settings)
    means = trainer.mean(rows)
    if trainer.progress > 0.25 and means["alignment"] < UNALIGNED_SCORE:
        trainer.say("warning: attention is not forming; check that the transcripts match the audio")
    return means


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)

    # Data: the log mel and pitch of each sentence, and tables of the symbols and the speakers.
    train, valid, settings, tokenizer = prepare(args, run)
    symbols = tokenizer.symbols
    speakers = sorted({u.speaker for u in train.utterances})

    # Model: it standardises mels itself, by the corpus's statistics or those that come with --init.
    kind, presets = MODELS[args.model]
    model_config = run.model_config(
        kind, presets, n_symbols=len(symbols), n_speakers=len(speakers), n_mels=settings.n_mels
    )
    model = kind(**model_config)
    model.load_state_dict(tts.mel_statistics(train), strict=False)

    # Batches: sentences of like length. Tacotron makes r frames a step.
    shape = dict(max_frames=args.batch_frames, r=model_config.get("r", 1))
    train_set = SentenceBatches(train, tokenizer, speakers, **shape)
    valid_set = SentenceBatches(valid, tokenizer, speakers, **shape)

    # Trainer: it resumes or loads --init here, which matches the rows of these tables by name.
    rows = {"symbols.weight": symbols, "aligner.table.weight": symbols, "speakers.weight": speakers}
    config = dict(
        tokenizer.config(),
        architecture=args.model,
        model=model_config,
        features=asdict(settings),
        speakers=speakers,
        longest_text=run.inherited["longest_text"] if run.resuming else max(MIN_LONGEST_TEXT, train_set.longest_text),
        data=dict(train=train.fingerprint(), valid=valid.fingerprint()),
    )
    has_two_stages = kind is DiffSpeech and args.diffusion_share
    schedule = run.schedule()
    if has_two_stages:
        schedule = two_stage_schedule(args, run, lambda: trainer.extra.get("first_stage_steps", 0))
    trainer = run.trainer(model, run.optimizer(model), schedule, config=config, rows=rows)
    model.load_state_dict({"pitch_std": tts.pitch_deviations(train, speakers)}, strict=False)  # never those of --init
    recipe = f"{args.model} {args.preset}"
    trainer.say(f"{recipe} departs from its paper: {DEPARTURES[recipe]}")
    if trainer.is_writer and not run.resuming:
        with trainer.samples() as folder:
            tts.preview_trimming(folder / "kept.wav", train)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, settings))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # DiffSpeech trains its FastSpeech first, and then DiffNet with that frozen.
            diffusion = has_two_stages and trainer.progress >= 1 - args.diffusion_share
            options = {"diffusion": diffusion} if kind is DiffSpeech else {}

            # Forward.
            with trainer.autocast():
                losses, _ = forward(model, batch, **options)
            loss: Any = sum(losses.values())

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()
            if not diffusion:
                trainer.extra["first_stage_steps"] = trainer.steps_done

            # Log; now and then, validate and save.
            trainer.log(loss=loss, **losses)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, settings))

    example = valid.first
    voice = ["--speaker", example.speaker] if example.speaker else []
    trainer.say(run.how_to_use("synthesize", "--text", example.text, *voice, "--out-file", "said.wav"))


if __name__ == "__main__":
    main()
