import random
import re

import pytest

from minispeech.text import Tokenizer, normalize, phonemes, prose


def written_out(line, language="en-us"):
    return normalize.write_out(prose.clean(line), language)


WRITTEN_AND_SAID = """
$1, $20, $0.99, $3.01, $5.00 | one dollar, twenty dollars, ninety-nine cents, three dollars and one cent, five dollars
£3.5 million or 20€ or $2bn | three point five million pounds or twenty euros or two billion dollars
a $5 bill, $10-20, $1987 | a five dollar bill, ten to twenty dollars, one thousand nine hundred eighty-seven dollars
1900, 1905, 2000, 2007, 2024 | nineteen hundred, nineteen oh five, two thousand, two thousand seven, twenty twenty-four
in 1987 things changed | in nineteen eighty-seven things changed
1250 people, 1,987 | one thousand two hundred fifty people, one thousand nine hundred eighty-seven
the 1980s, '90s, 1914-18 | the nineteen eighties, nineties, nineteen fourteen to eighteen
1st, 12th, 22nd, 40th, 103rd | first, twelfth, twenty-second, fortieth, one hundred third
3:45 pm, 10:00, 7am, 9:05 a.m., 14:30 | three forty-five P.M, ten o'clock, seven A.M, nine oh five A.M, fourteen thirty
I am 5 amps, 2:1 | I am five amps, two to one
4 July, Jan. 5, May 3-5 | the fourth of July, January fifth, May third to fifth
2020-03-16 or 16/3/2020 | March sixteenth, twenty twenty or March sixteenth, twenty twenty
3/4/2020 | three, four, twenty twenty
3.14, .5, -5°C, 007 | three point one four, point five, minus five degrees Celsius, zero zero seven
10-20%, 1 kg, 5km, a 6-ft man | ten to twenty percent, one kilogram, five kilometers, a six foot man
1/2, 2 3/4, 1½, 24/7 | one half, two and three quarters, one and a half, twenty-four seven
555-0123, 500-1000 | five five five, zero one two three, five hundred to one thousand
mp3, COVID-19, v1.2.3, No. 5, #1 | mp three, COVID-nineteen, v one point two point three, number five, number one
Henry VIII, World War II, Then I left | Henry the eighth, World War two, Then I left
Mr. and Mrs. Lee Jr. met Prof. Wu | Mister and Missus Lee Junior met Professor Wu
Dr. Ng of St. Paul, Elm St. or 12 Oak Dr. | Doctor Ng of Saint Paul, Elm Street or twelve Oak Drive
3x, 5x7, 6'2", call 911 | three times, five by seven, six foot two, call nine one one
e.g. R&D and/or us vs. them. No. | for example R and D and or us versus them. No.
<5 mg, >10 mL, ~5% | less than five milligrams, greater than ten milliliters, about five percent
low:-5°C, “-5”, r=-0.4 | low: minus five degrees Celsius, “ minus five”, r= minus zero point four
-$5 or $-5, -5 to -10 | minus five dollars or minus five dollars, minus five to minus ten
6 * 7 = 42, 9 - 4 = 5 | six times seven = forty-two, nine minus four = five
8 / 2 = 4; 3 x 4 = 12 | eight divided by two = four; three times four = twelve
2^10, x², 10⁹, 50 m² | two to the power of ten, x squared, ten to the power of nine, fifty square meters
10\u202f000 or 1 000 000, Room 5 200 | ten thousand or one million, Room five two hundred
due 15-01-2020, 1-2-3 | due January fifteenth, twenty twenty, one, two, three
9am-5pm, 1st-3rd, Mon-Fri | nine A.M to five P.M, first to third, Monday to Friday
$5m-$10m, won 3-1 | five million dollars to ten million dollars, won three to one
$20/month, 5 mg/kg/day | twenty dollars per month, five milligrams per kilogram per day
140/90 mmHg, on 3/4 | one hundred forty over ninety millimeters of mercury, on three slash four
020 7946 0958 | zero two zero, seven nine four six, zero nine five eight
5m users, 5m long, 5g network | five-M users, five meters long, five G network
3M, 4K TV, 2M users | three M, four K TV, two million users
in his 30s, wait 30s | in his thirties, wait thirty S
1-1/2 cups, 1/2 tsp, 1½ lbs | one and a half cups, one half teaspoon, one and a half pounds
a 1:10 dilution, John 3:5 | a one to ten dilution, John three, five
CHAPTER IV, Stage IV, Rocky II, Henry V | CHAPTER four, Stage four, Rocky two, Henry the fifth
Start IV fluids in the part I chose | Start I.V fluids in the part I chose
1/3rd, 2020-03, 555 0123 | one third, twenty twenty dash oh three, five five five, zero one two three
miles/hour, 25 mg/5 mL | miles per hour, twenty-five milligrams per five milliliters
IT WAS LATE in the IT room | it was late in the IT room
http:// or https://a.org/b_1 | http colon slash slash or https colon slash slash a dot org slash b underscore one
"""


@pytest.mark.parametrize("row", WRITTEN_AND_SAID.strip().splitlines(), ids=lambda row: ascii(row[:12]))
def test_english_is_written_out(row):
    written, expected = row.split(" | ")
    assert written_out(written) == expected


@pytest.mark.parametrize(
    "language, written, expected",
    [
        ("de", "am 3. Mai -5 Grad, 3–5 cm", "am dritten Mai minus 5 Grad, 3 bis 5 cm"),
        ("de", "Tel. 030 1234", "Tel. 0 3 0, 1 2 3 4"),
        ("fr-fr", "XIXe siècle, <5", "19ème siècle, inférieur à 5"),
        ("ru", "-5°, 10 000 ₽", "минус 5 градусов , 10000 рублей"),
        ("cmn", "增长25%", "增长 百分之 25"),
        ("ar", "1٬000 و 5٪", "1000 و 5 بالمئة"),
    ],
)
def test_signs_in_other_languages(language, written, expected):
    assert written_out(written, language) == expected


def test_numbers_sound_as_espeak_reads_their_digits():
    def sounds(words):
        joined = "".join(phoneme for word in phonemes.phonemize(words, "en-us") for phoneme in word)
        return re.sub("[ˈˌː]", "", joined).translate(str.maketrans("ɾɪᵻ", "təə")).replace("ɹɹ", "ɹ")

    rng = random.Random(0)
    for n in [*range(120), *(rng.randrange(2000, 10 ** rng.randint(4, 12)) for _ in range(100))]:
        assert sounds(normalize.cardinal(n)) == sounds(str(n)), n
    for n in range(1, 100):
        ending = "th" if 10 < n < 14 else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
        assert sounds(normalize.ordinal(str(n))) == sounds(f"{n}{ending}"), n


FORMS = """
N N.N N,NNN $N $N.NN £Nm N% -N N-N N-N-N NN-NN-NNNN N/N N/N/NNNN N:NN N:NN:NN Nam-Npm Nth NNs NNNN NNNN-NN <N >N ≤N ~N
N+N N*N N-N=N N^N N×N N÷N ±N N°C N‰ Nkg/m Nm N.N.N NNN-NNNN #N §N N½ (N) N'N" v.N N€ N₽ Ne-N N–N N&N N@N √N x=-N
""".split()
CONTEXTS = ["{}", "It was {} then.", "Call {} now", "May {}", "No. {}", "a {} mg dose", "“{}”", "low:{}", "{} people"]


def samples(count):
    for seed in range(count):
        rng = random.Random(seed)
        forms = rng.choice([" ", ", ", " and "]).join(rng.sample(FORMS, rng.randint(1, 2)))
        yield rng, rng.choice(CONTEXTS).format(re.sub("N", lambda _, rng=rng: rng.choice("0123456789"), forms))


def test_every_digit_leaves_a_trace():
    for rng, line in samples(1000):
        assert not re.search("[0-9]", written_out(line)), line
        for digit in re.finditer("[0-9]", line):
            changed = line[: digit.start()] + rng.choice("123456789".replace(digit[0], "")) + line[digit.end() :]
            assert written_out(changed) != written_out(line), (line, changed)


@pytest.mark.parametrize("language", ["en-us", "de", "ru", "cmn", "sv"])
def test_every_sign_is_said_or_reported(language):
    def sounds(line):
        return [symbol for symbol in tokenizer.split(line) if symbol not in " .,:"]

    tokenizer = Tokenizer(language=language)
    signs = r"[$£€₽%‰°<>≤~+×÷±√=§]|(?<=\d)[*^]|(?<![\w)])-(?=\d)" if language == "en-us" else "[$£€₽%‰°<>≤×÷±√=§]"
    for _, line in samples(400 if language == "en-us" else 100):
        for sign in re.finditer(signs, line):
            assert sounds(f"{line[: sign.start()]} {line[sign.end() :]}") != sounds(line), (line, sign[0])
