import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import train, weights

import train_tts
from minispeech import checkpoint
from minispeech.__main__ import main
from minispeech.data import tts
from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError
from minispeech.features import MELS, griffin_lim, pitch
from minispeech.plot import read_log
from minispeech.synthesize import Piece, Synthesizer
from minispeech.vocode import Vocoder

BOTH = pytest.mark.parametrize("model", ["tacotron", "diffspeech"])


@BOTH
def test_output_is_seeded_and_ignores_the_rest_of_the_batch(trained, model):
    together = Synthesizer(trained(model)).mels(["salo fila osa", "osa"], "v2")[1]
    np.testing.assert_allclose(together, Synthesizer(trained(model)).mels(["Osa"], "v2")[0], atol=1e-3)
    assert not np.array_equal(*(Synthesizer(trained(model), seed=seed).mels(["osa"], "v2")[0] for seed in (0, 1)))


def synthesize(model, *arguments):
    main(["synthesize", str(model), "--speaker", "v1", *map(str, arguments)])


def test_a_line_that_cannot_be_said_leaves_its_number_out(trained, tmp_path, capsys):
    (tmp_path / "lines.txt").write_text("salo\r\n\r\n?!\r\n" + "osa " * 12, "utf-8-sig")
    with pytest.raises(SystemExit, match="2"):
        synthesize(trained("fastspeech"), "--text-file", tmp_path / "lines.txt", "--out", tmp_path / "o", "--save-mel")
    assert "0002.wav: '?!': nothing to say" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "o").iterdir()) == ["0001.npy", "0001.wav", "0003.npy", "0003.wav"]
    assert np.load(tmp_path / "o/0001.npy").shape == (80, sf.info(tmp_path / "o/0001.wav").frames // 256)


@pytest.mark.parametrize("flag, name", [("--out", "."), ("--out-file", "0001.wav")])
def test_words_that_are_left_out_give_the_rest_and_exit_2(trained, tmp_path, capsys, flag, name):
    with pytest.raises(SystemExit, match="2"):
        synthesize(trained("fastspeech"), "--text", "salo жук osa", flag, tmp_path / name)
    assert "'ж'" in capsys.readouterr().err and sf.info(tmp_path / "0001.wav").frames


def test_refusals_and_the_step_cap(trained, capsys):
    synthesizer = Synthesizer(trained("tacotron"))
    for speaker in (None, "nobody"):
        with pytest.raises(InputError, match="choose --speaker from .*v2"):
            synthesizer("osa", speaker)
    with pytest.raises(InputError, match="no control of speed"):
        Synthesizer(trained("tacotron"), speed=2)
    with pytest.raises(InputError, match="only DiffSpeech"):
        Synthesizer(trained("fastspeech"), sampling_steps=4)
    torch.nn.init.constant_(synthesizer.model.to_stop.bias, -99)
    assert len(synthesizer.mels(["osa"], "v1")[0]) == 100 and "step cap" in capsys.readouterr().err
    with pytest.raises(InputError, match="nothing to say"):
        synthesizer("123", "v1")


def test_speed_and_sampling_steps(trained):
    def mel(**controls):
        return Synthesizer(trained("diffspeech"), **controls).mels(["salo fila osa"], "v1")[0]

    assert len(mel(speed=0.5)) == pytest.approx(2 * len(mel()), abs=2)
    variants = [mel(), mel(sampling_steps=3), mel(sampling_steps=0)]
    assert len({variant.shape for variant in variants}) == 1 and len({variant.tobytes() for variant in variants}) == 3


def test_the_default_model_has_no_denoiser_and_can_be_given_one(trained, corpus, tmp_path, capsys):
    old = weights(trained("fastspeech"))
    run = train("diffspeech", corpus, tmp_path, "--init", trained("fastspeech"), "--steps", 2, "--lr", 1e-9)
    new = weights(run / "last.pt")
    assert "diffspeech small departs from its paper" in capsys.readouterr().err
    assert {name.split(".")[0] for name in new.keys() - old.keys()} == {"denoiser", "mel_min", "mel_max"}
    torch.testing.assert_close({name: new[name] for name in old}, old)


def test_diffspeech_is_usable_before_its_second_stage_and_never_goes_back(corpus, tmp_path):
    train("diffspeech", corpus, tmp_path, "--steps", 4, "--validate-every", 1, "--keep", 9)
    early = tmp_path / "step-00000002.pt"
    np.testing.assert_array_equal(*(Synthesizer(early, sampling_steps=n).mels(["osa"], "v1")[0] for n in (None, 0)))
    train("diffspeech", corpus, tmp_path, "--steps", 8)
    before, after = weights(early), weights(tmp_path / "last.pt")
    assert {name.split(".")[0] for name in after if not torch.equal(before[name], after[name])} == {"denoiser"}


@BOTH
def test_a_new_voice_from_a_trained_model(trained, corpus, tmp_path, model, capsys):
    shutil.copytree(corpus / "v3", tmp_path / "voices/new")
    train_tts.main(f"--data {tmp_path}/voices --out {tmp_path}/run --init {trained(model)} --steps 1 --lr 1e-9".split())
    run = tmp_path / "run"
    old, new = checkpoint.load(trained(model)), checkpoint.load(run / "best.pt")
    assert "speakers.weight['new']" in capsys.readouterr().err and new["config"]["architecture"] == model
    torch.testing.assert_close(old["model"]["symbols.weight"], new["model"]["symbols.weight"])
    main(f"evaluate {run}/best.pt --data {tmp_path}/voices".split())  # one voice needs no name
    scores = json.loads(capsys.readouterr().out)
    assert (
        scores["utterances"] == 6
        and scores["mcd_db"] > 0
        and {"length_error_percent", "pitch_error_cents"} < scores.keys()
    )


def test_phonemes_the_papers_attention_and_vocoder_features(corpus, tmp_path, capsys):
    rows = [f"{path}|M IY1 N AA0" for path in sorted(corpus.glob("v1/wavs/*.wav"))]
    (tmp_path / "list.txt").write_text("\n".join(rows))
    options = "--steps 1 --phonemes --features hifigan --set attention=location r=3".split()
    run = train("tacotron", tmp_path / "list.txt", tmp_path / "run", *options)
    synthesizer = Synthesizer(run / "best.pt")
    assert (
        synthesizer.symbols[3:] == ["AA0", "IY1", "M", "N"] and synthesizer.rate == 22050 and len(synthesizer("N AA0"))
    )
    assert "attention is not forming" in capsys.readouterr().err


def test_an_article_has_its_pauses_and_one_level(trained, monkeypatch):
    synthesizer = Synthesizer(trained("fastspeech"))
    levels = iter([0.01, 0.1, 1, 3])
    monkeypatch.setattr(synthesizer, "_to_wave", lambda mel: next(levels) * np.cos(np.arange(4096, dtype="f")))
    waves = list(synthesizer.stream("* * *\nSalo\nfila. Osa.\n\nMinami.\n\n* * *\n\nFila\n", "v1"))
    assert [(len(wave) - 4096) / 16000 for wave in waves] == [0, 0.35, 0.85, 1.85]
    assert [20 * np.log10(wave[-4096:].std()) for wave in waves] == pytest.approx([-22] * 4, abs=0.05)


def test_an_endless_text_is_read_as_it_is_needed(trained):
    lines = iter(["Salo fila."] * 1000)
    waves = Synthesizer(trained("fastspeech")).stream(lines, "v1")
    assert next(waves).any() and len(list(lines)) > 990


def test_a_long_mel_is_vocoded_from_pause_to_pause(trained, monkeypatch):
    synthesizer = Synthesizer(trained("fastspeech"))
    (mel,) = synthesizer.mels(["salo fila osa. " * 60], "v1")
    sizes = []
    monkeypatch.setattr(synthesizer, "_to_wave", lambda part: sizes.append(len(part)) or np.ones(256 * len(part)))
    assert len(synthesizer.vocode(mel)) == 256 * len(mel) and max(sizes) < len(mel) / 20


def test_one_file_from_standard_input(trained, tmp_path, monkeypatch, capsys):
    article = "Salo\r\nfila. 42.\r\n\r\nOsa."
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(article.encode("utf-8-sig"))))
    with pytest.raises(SystemExit, match="2"):
        synthesize(trained("diffspeech"), "--text-file", "-", "--out-file", tmp_path / "new/a.flac")
    assert "'42.'" in capsys.readouterr().err
    expected = np.concatenate(list(Synthesizer(trained("diffspeech")).stream("Salo fila.\n\nOsa.", "v1")))
    assert sf.info(tmp_path / "new/a.flac").format == "FLAC"
    np.testing.assert_allclose(sf.read(tmp_path / "new/a.flac")[0], expected, atol=1e-4)


def test_a_wav_streams_to_standard_output_and_ends_quietly_when_the_pipe_closes(trained):
    command = [sys.executable, "-m", "minispeech", "synthesize", trained("fastspeech"), "--speaker", "v1"]
    command += ["--text", "Salo fila. " * 500, "--out-file", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wave, rate = sf.read(io.BytesIO(process.stdout.read(4000)))
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0
    expected = next(Synthesizer(trained("fastspeech")).stream("Salo fila.", "v1"))
    np.testing.assert_allclose(wave, expected[: len(wave)], atol=1e-4)
    assert rate == 16000 and len(wave) > 1900


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--text 42 --out-file a.wav", "nothing to say"),
        ("--out o", "nothing to say"),
        ("--text osa --out-file a.txt", "a.txt"),
        ("--text osa --out-file a.wav --save-mel", "use --out DIR"),
        ("--text osa --out-file mine.wav", "add --overwrite"),
        ("--text osa --out-file a.wav --lexicon none.txt", "none.txt"),
        ("--text-file - --out-file a.wav", "not UTF-8"),
    ],
)
def test_a_refusal_writes_nothing(trained, tmp_path, monkeypatch, capsys, arguments, message):
    model = trained("diffspeech")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9")))
    (tmp_path / "mine.wav").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        synthesize(model, *arguments.split())
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.wav": "mine"}


def test_numbered_files_are_replaced_only_on_request_and_never_deleted(trained, tmp_path):
    synthesize(trained("fastspeech"), "--text", "osa\nsalo", "--out", tmp_path)
    first = (tmp_path / "0001.wav").read_bytes()
    with pytest.raises(SystemExit, match="2"):
        synthesize(trained("fastspeech"), "--text", "fila", "--out", tmp_path)
    assert (tmp_path / "0001.wav").read_bytes() == first
    synthesize(trained("fastspeech"), "--text", "fila", "--out", tmp_path, "--overwrite")
    assert (tmp_path / "0001.wav").read_bytes() != first and (tmp_path / "0002.wav").exists()


def test_the_checkpoint_remembers_its_language_and_lexicon(corpus, tmp_path, capsys):
    (tmp_path / "words.txt").write_text("minami /ˈdɑːd/\nxyz osa", "utf-8")
    options = ["--language", "en-us", "--lexicon", tmp_path / "words.txt"]
    run = train("diffspeech", corpus / "v1", tmp_path / "run", "--steps", 1, *options)
    train("diffspeech", corpus / "v1", run, "--steps", 2, *options)
    with pytest.raises(SystemExit, match="2"):
        train("diffspeech", corpus / "v1", run, "--steps", 3, "--language", "it")
    assert "language was" in capsys.readouterr().err

    synthesizer = Synthesizer(run / "best.pt")
    assert synthesizer.language == "en-us" and "d" in synthesizer.symbols  # the demo corpus has no d
    np.testing.assert_array_equal(*synthesizer.mels(["xyz 2", "osa two"]))
    np.testing.assert_array_equal(*Synthesizer(run / "best.pt", lexicon={"XYZ": "fila"}).mels(["xyz", "fila"]))
    assert not np.array_equal(*synthesizer.mels(["xyz", "fila"]))


def test_a_reduction_factor_longer_than_the_clips_is_refused(corpus, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        train("tacotron", corpus, tmp_path, "--steps", 1, "--set", "r=200")
    assert "--set r=200" in capsys.readouterr().err


def test_other_features_beside_init_are_refused(trained, corpus, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        train("diffspeech", corpus, tmp_path, "--steps", 1, "--init", trained("diffspeech"), "--features", "hifigan")
    assert "--features was" in capsys.readouterr().err


def test_minutes_of_english_are_told_of_the_shipped_model(corpus, tmp_path, capsys):
    rows = [f"{path}|It is the {n}th." for n, path in enumerate(sorted(corpus.glob("v1/wavs/*.wav")))]
    (tmp_path / "list.txt").write_text("\n".join(rows))
    train("fastspeech", tmp_path / "list.txt", tmp_path / "run", "--steps", 1, "--language", "en-us")
    assert "--init shipped" in capsys.readouterr().err


def test_the_second_stage_has_its_own_rate_and_decay_across_a_resume(corpus, tmp_path):
    options = "--steps 10 --optimizer adam --lr 0.001 --warmup-steps 0 --decay step --decay-every 4 --log-every 1"
    options += " --diffusion-lr 0.008 --diffusion-decay-every 2 --save-every 7 --keep 9"
    expected = [0.001] * 4 + [0.0005] + [0.008, 0.008, 0.004, 0.004, 0.002]
    for resume in ([], ["--resume", tmp_path / "step-00000007.pt"]):
        train("diffspeech", corpus, tmp_path, *options.split(), *resume)
        assert [row["lr"] for row in read_log(tmp_path) if "lr" in row] == pytest.approx(expected)


def test_a_run_shows_what_trimming_kept(trained):
    samples = trained("diffspeech").parent / "samples"
    last_end_s = float((samples / "kept.txt").read_text().splitlines()[-1].split()[1])
    assert sf.info(samples / "kept.wav").duration > last_end_s > 0 and (samples / "kept.png").exists()


def test_a_clause_is_cut_only_where_the_model_paused_at_a_comma(trained):
    synthesizer = Synthesizer(trained("fastspeech"))
    levels = torch.tensor([0.0, 0, -4, -5, 0, -1, 0, -6, 0, 0])  # a frame for each token; the second comma is loud
    synthesizer._generate = lambda *_: [(levels[:, None].repeat(1, 80), torch.arange(10))]
    assert [len(clause) for clause in synthesizer._clauses(Piece(list("a, b,c d"), False), 0)] == [3, 7]


@pytest.mark.parametrize("sampling_steps, is_sharpened", [(None, False), (0, True)])
def test_a_guided_mel_is_not_sharpened_again(trained, sampling_steps, is_sharpened):
    (mel,) = Synthesizer("shipped").mels(["A smooth mel."])
    sharp, plain = (Vocoder(sharpen=sharpen).from_mel(mel) for sharpen in (True, False))
    wave = Synthesizer(trained("diffspeech"), sampling_steps=sampling_steps).vocode(mel)
    assert np.corrcoef(sharp, plain)[0, 1] < 0.99
    assert np.corrcoef(wave, sharp if is_sharpened else plain)[0, 1] > 0.9999


def test_the_choice_of_vocoder(trained, corpus, tmp_path, capsys):
    (mel,) = Synthesizer(trained("diffspeech")).mels(["salo fila"], "v1")
    by_vocoder = Vocoder(sharpen=False).from_mel(mel)
    choices = {"": by_vocoder, "--vocoder shipped": by_vocoder}
    choices["--vocoder griffin-lim"] = griffin_lim(mel, MELS["16k"]).numpy()
    for choice, expected in choices.items():
        synthesize(
            trained("diffspeech"), "--text", "salo fila", "--out", tmp_path, "--overwrite", *choice.split(maxsplit=1)
        )
        assert np.corrcoef(sf.read(tmp_path / "0001.wav")[0], expected)[0, 1] > 0.999

    other = train("diffspeech", corpus / "v1", tmp_path / "run", "--steps", 1, "--features", "hifigan") / "best.pt"
    with pytest.raises(InputError, match="for other mels"):
        Synthesizer(other, vocoder="shipped")


def test_the_shipped_model_needs_no_other_flag_and_lists_its_voices(tmp_path, capsys):
    main(["synthesize", "shipped", "--text", "It is 5 o'clock. Are you ready?", "--out-file", str(tmp_path / "a.wav")])
    assert 2 < sf.info(tmp_path / "a.wav").duration < 5 and not capsys.readouterr().err
    main(["synthesize", "shipped", "--list-speakers"])
    speakers = set(capsys.readouterr().out.split())
    assert len(speakers - {"slt", "bdl"}) == len(speakers) - 2 >= 40


@pytest.mark.parametrize("speaker", ["slt", "bdl"])
def test_only_a_yes_or_no_question_ends_on_a_rise(speaker):
    synthesizer = Synthesizer("shipped")

    def ending(text):
        """In semitones over the sentence's median."""
        hz = pitch(synthesizer(text, speaker), MELS["16k"])
        semitones = 12 * hz[hz > 0].log2()
        return semitones[-8:].median() - semitones.median()

    assert ending("Is the water warm.") < 0 and 1 < ending("Is the water warm?") < 7
    assert ending("Where is the water?") < 0


def test_a_voice_learnt_from_the_shipped_one_has_its_own_pitch_range(corpus, tmp_path):
    train_tts.main(f"--data {corpus}/v1 --init shipped --steps 1 --no-check-text --out {tmp_path}".split())
    synthesizer = Synthesizer(tmp_path / "best.pt")
    assert synthesizer.language == "en-us" and len(synthesizer("Hello.")) > 4000
    clips = tts.load(read_corpus(corpus / "v1"), MELS["16k"], synthesizer.tokenizer)
    expected = tts.pitch_deviations(clips, synthesizer.speakers)
    assert synthesizer.model.pitch_std.item() == pytest.approx(expected.item(), rel=0.25)
