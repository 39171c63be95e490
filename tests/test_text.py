import doctest
import random
import sys

import pytest

from minispeech.errors import InputError
from minispeech.text import Tokenizer, normalize, phonemes, prose, tokenizer
from minispeech.text.lexicon import read_lexicon
from minispeech.text.tokenizer import SPECIAL

PANGRAM = "The quick brown fox jumps over the lazy dog, and a shy boy thinks of his huge yellow garage."


def learnt(*texts, times=20, **options):
    """A tokenizer whose corpus holds each of the texts often."""
    made = Tokenizer(**options)
    made.learn(line + " " * copy for line in texts for copy in range(times))
    return made


def read(made, line, limit=999):
    return "|".join("".join(piece) for piece in made.pieces(line, limit))


def said(line, language="en-us", **lexicon):
    return "".join(Tokenizer(language=language, lexicon=lexicon).split(line))


@pytest.mark.parametrize("module", [normalize, tokenizer])
def test_the_examples_in_docstrings(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


def test_long_text_is_never_cut_after_a_title():
    assert read(learnt(PANGRAM), "So we saw Mr. Smith there", 16) == "so we saw|mr. smith there"
    assert read(learnt(PANGRAM), "Figs etc. So we saw Dr. Wu", 14) == "figs etc.|so we saw|dr. wu"


# Characters


def test_no_word_is_mangled():
    made = learnt(PANGRAM)
    assert read(made, "Café and/or naïve;done") == "cafe and or naive done"
    assert read(made, "“Straße”, ﬁne (Łódź). Don’t") == "strasse, fine lodz. dont"
    assert made.doubts("Café and/or naïve;done") == []
    assert made.left_out("я a%") == ["%", "я"] and "cannot read: '%' 'я'" in made.doubts("я a%")[0]


def test_what_the_corpus_barely_holds():
    made = Tokenizer()
    warnings = made.learn([PANGRAM + " " * copy for copy in range(20)] + ["A café; in 1908, ж."])
    assert "'0' '1' '8' '9' 'ж' under 20 times" in warnings[0] and "é" not in warnings[0]
    assert "1 of the transcripts have numbers" in warnings[1]
    assert read(made, "café; so") == "cafe so" and read(learnt("café; so"), "café; so") == "café; so"
    assert "barely held 'ж'" in made.doubts("ж")[0]


@pytest.mark.parametrize("line", ["Take 20 drops", "Take 19 drops", "Take ½ a drop", "Take ٣ drops"])
def test_a_model_of_characters_never_just_leaves_out_a_number(line):
    made = Tokenizer()
    made.learn([PANGRAM + " " * copy for copy in range(20)] + ["In 1918."])
    assert made.pieces(line, 99) == [] and made.left_out(line) and "write numbers as words" in made.doubts(line)[0]


def test_digits_that_are_tones_are_no_numbers():
    made = learnt("ni3 hao3")
    assert made.doubts("hao3") == [] and "cannot read digits" in made.doubts("ni3 3")[0]


def test_turkish_capitals():
    assert read(learnt("Işık iyi, İzmir"), "IŞIK İyi") == "ışık iyi"
    assert read(learnt("It is in Yıldız, " + "i" * 30), "It İs") == "it is"
    assert said("IRMAK İLE IŞIK", "tr") == said("ırmak ile ışık", "tr")


# Phonemes


def test_a_token_is_a_sound_with_its_stress_or_a_gap():
    split = Tokenizer(language="en-us").split
    assert split("Join, little star") == [
        "dʒ",
        "ˈɔɪ",
        "n",
        ",",
        "l",
        "ˈɪ",
        "ɾ",
        "ə",
        "l",
        " ",
        "s",
        "t",
        "ˈɑː",
        "ɹ",
        ".",
    ]
    assert said('"Stop!" (he said) -- twice... ok?!') == "stˈɑːp!hiː sˈɛd,twˈaɪs,ˌoʊkˈeɪ?"
    assert said("*one*\0two;three") == said("one two; three")
    assert "ˈeɪ" in said("Vitamin A is good")
    assert said("THIS IS IT") == said("this is it")
    assert said("Dr. Lee paid $20 in 1987.") == said("Doctor Lee paid twenty dollars in nineteen eighty-seven")
    assert "(" not in said("Das Team, am 3. Mai", "de") and said("Das Team, am 3. Mai", "de").count(".") == 1


@pytest.mark.parametrize(
    "symbol, nearest",
    [("ˌuː", "ˈuː"), ("ˈi", "ˈiː"), ("n̩", "ə n"), ("ˈɑ̃", "ˈɑː"), ("x", "k"), ("ˈɔɪ", "ˈɔː ɪ"), ("?", "."), ("ʘ", "")],
)
def test_the_nearest_known_phoneme(symbol, nearest):
    known = {"uː", "ˈuː", "ˈiː", "ə", "n", "ˈɑː", "k", "ˈɔː", "ɪ", "."}
    assert phonemes.nearest_phonemes(symbol, known) == (nearest.split() or None)


def test_a_rare_phoneme_trains_its_neighbour():
    made = Tokenizer(language="en-us")
    assert made.learn([*(f"A lock{' ' * copy}" for copy in range(20)), "A loch?"]) == []
    assert "x" not in made.symbols and made("A loch?") == made("A lock.")
    assert made.left_out("A mock") == ["m"]


def test_phonemes_are_cut_at_sentences_then_clauses():
    made = learnt(PANGRAM, "A dog.", language="en-us")
    assert read(made, "Dog. Dog, dog dog dog dog", 12) == "dˈɑːɡ.|dˈɑːɡ,|dˈɑːɡ dˈɑːɡ dˈɑːɡ,|dˈɑːɡ."


def test_capitals_are_read_as_words_or_letters_wherever_they_stand():
    assert said("IT WAS LATE when") == said("It was late when")
    assert said("It uses (SNI) here").replace(",", " ") == said("It uses SNI here")


@pytest.mark.parametrize(
    "language, words", [("cmn", "妈麻马骂吗"), ("yue", "詩史試時市是"), ("vi", "ma má mà mả mã mạ".split())]
)
def test_tones_stay_apart(language, words):
    assert len({said(word, language) for word in words}) == len(words)


def test_a_table_with_one_digit_for_each_tone_still_speaks():
    made = Tokenizer(language="cmn")
    made.restore(made.config() | {"symbols": [*SPECIAL, "m", "ˈɑ", "ˈɑɜ", "5", "2", " ", "."]})
    assert [read(made, word) for word in "妈麻马骂"] == ["mˈɑ5.", "mˈɑɜ.", "mˈɑ2.", "mˈɑ5."]


def test_the_marks_of_other_scripts():
    for language, line, marks in ("ur", "گھر، باغ۔ وہ؟", ",.?"), ("am", "ቤት፣ ዛፍ። ነው፧", ",.?"), ("el", "Ναι; Όχι", "?."):
        assert "".join(symbol for symbol in Tokenizer(language=language).split(line) if symbol in ",.?") == marks
    assert said("Haus Nr. 4 am See", "de").count(".") == 1


@pytest.mark.parametrize(
    "language, line",
    [
        ("ja", "山は高い"),
        ("en-us", "Москва"),
        ("en-us", "λόγος"),
        ("de", "שלום"),
        ("th", "ม้า"),
        ("cmn", "𠀀"),
        ("es", "5 ∈"),
    ],
)
def test_what_espeak_cannot_read_is_refused_in_training(language, line):
    with pytest.raises(InputError, match="cannot read .* train on characters"):
        Tokenizer(language=language).learn([line])


@pytest.mark.parametrize(
    "language, line",
    [
        ("ja", "コーヒー・ケーキ"),
        ("ko", "안녕"),
        ("ta", "இனிமை"),
        ("hi", "दुःख हँसी"),
        ("ru", "объём"),
        ("en-us", "α Nguyễn ₽"),
    ],
)
def test_what_espeak_can_read_is_kept(language, line):
    assert "<" not in said(line, language) and "le̞tə" not in said(line, language)


def test_a_foreign_letter_does_no_harm_to_the_words_after_it():
    made = learnt(PANGRAM, language="en-us")
    for letter in "Ꭰǂ山я":
        assert made(f"The {letter} brown dog") == made("The brown dog")
        assert made.left_out(f"The {letter} brown dog") == [f"<{letter}>"]


def test_espeak_drops_no_word_of_a_long_clause():
    assert said("777777777 " * 40, "de").count("mɪljˈoːn") == 40


def test_a_hyphen_after_a_silent_mark_does_not_end_the_process():
    assert said("¶-a", "vi") == said("a", "vi")


def test_no_text_fails():
    parts = [
        *"0123456789$£%.,:/-– '½°(<>&#*[]=^²~@\n\0…\udce9\ue000Ꭰ山я😀।ﷺ",
        "th",
        "am",
        "May ",
        "km",
        "Dr. ",
        "s'",
        "IV",
    ]
    made = [learnt(PANGRAM, language=code, lexicon={"May": "/meɪ/"}) for code in ("en-us", "de", "cmn")]
    made.append(learnt(PANGRAM))
    lines = ["s'" * 220, "ab " + "." * 1500, "é." * 130, "é. " * 130]
    for seed in range(800):
        rng = random.Random(seed)
        lines.append("".join(rng.choices(parts, k=8)) if seed % 20 else "".join(rng.choices(parts, k=2)) * 100)
    for index, line in enumerate(lines):
        reader = made[index % len(made) if index > 3 else 0]
        for sentence in prose.sentences([line], reader.language):
            for piece in reader.pieces(sentence.text, 30):
                assert set(piece) <= set(reader.symbols) and len(piece) <= 31, line


def test_refusals(monkeypatch):
    with pytest.raises(InputError, match="--language en: .* en-gb, .*en-us"):
        Tokenizer(language="en")
    with pytest.raises(InputError, match="give one"):
        Tokenizer(language="en-us", phonemes=True)
    monkeypatch.setitem(sys.modules, "espeakng_loader", None)
    with pytest.raises(InputError, match=r"\[text\] extra: pip install phonemizer espeakng-loader"):
        Tokenizer(language="cy")


# The lexicon


def lexicon_of(lines, folder):
    (folder / "f").write_text("\n".join(lines), "utf-8")
    return read_lexicon(folder / "f")


def test_a_lexicon_file(tmp_path):
    lines = ["# names", "", "SQL  sequel", "New York\tnoo york", "C++ = see plus plus", "SQL sequel"]
    assert lexicon_of(lines, tmp_path) == {"SQL": "sequel", "New York": "noo york", "C++": "see plus plus"}
    for bad, message in (["a b", "alone"], "f:2: 'alone' is not a word and"), (["a b", "a c"], "f:2: 'a' already"):
        with pytest.raises(InputError, match=message):
            lexicon_of(bad, tmp_path)


@pytest.mark.parametrize(
    "line",
    ["SQL sequel # a database", "SQL sequel // x", '"SQL"\t"sequel"', '"SQL","sequel"', "SQL: sequel", "SQL -> sequel"],
)
def test_a_lexicon_as_people_write_it(line, tmp_path):
    (tmp_path / "a.txt").write_text(f"word\tpronunciation\n{line}\n", "utf-8-sig")
    assert read_lexicon(tmp_path / "a.txt") == {"SQL": "sequel"}


@pytest.mark.parametrize(
    "line", ["SQL\tsequel\tchecked", "SQL  sequel  noun", "SQL sequel (db)", "Aoife /ˈiːfə/ Irish"]
)
def test_a_further_column_is_refused(line, tmp_path):
    with pytest.raises(InputError, match="f:1: .* write just those two"):
        lexicon_of([line], tmp_path)


def test_a_lexicon_replaces_whole_words():
    lexicon = {"don": "dawn", "US": "you ess", "us": "uss", "new": "noo", "new york": "enwy", "東京": "とうきょう"}
    made = Tokenizer(lexicon=lexicon)
    line = "Don’s DON don't donate, US us, New York new 東京へ"
    assert "".join(made.split(line)) == "dawn's dawn don't donate, you ess uss, enwy noo とうきょうへ"
    assert Tokenizer(phonemes=True, lexicon={"hi": "HH AY1"}).split("Hi, AH0") == ["HH", "AY1", ",", "AH0"]


def test_a_lexicon_with_a_language():
    assert said("Use SQL", SQL="sequel") == said("Use sequel")
    assert said("The Aoife's cat", Aoife="/ˈiː.fə/") == "ðɪ ˈiːfəz kˈæt."
    assert said("Ask Dr. Rhys's son", Rhys="ˈriːs").startswith("ˈæsk dˈɑːktɚ ɹˈiːsɪz ")
    assert phonemes.parse_ipa("/təˈmeɪ.toʊ dʒ/", "en-us") == ("t", "ə", "m", "ˈeɪ", "t", "oʊ", "dʒ")
    for options, entry in (dict(language="en-us"), "T AH0"), (dict(language="en-us"), "/./"), ({}, "/tə/"):
        with pytest.raises(InputError, match="--lexicon: 'to'"):
            Tokenizer(**options, lexicon={"to": entry})


def test_fine_tuning_keeps_symbols_only_of_the_same_kind():
    old = learnt("xyz", lexicon={"a": "b"}).config()
    made = Tokenizer.from_config(old, lexicon={"c": "d"})
    assert made.learn(["x"], inherited=old) == [] and made.symbols == [*SPECIAL, *"xyz"]
    assert made.split("a c") == list("b d")
    made = Tokenizer.from_config(old, language="en-us")
    made.learn(["see"], inherited=old)
    assert made.symbols == [*SPECIAL, *" ,.", "s", "ˈiː"] and not made.config()["lexicon"]
