"""English numbers, dates, units and abbreviations, written out as they are said.

`RULES` is applied from top to bottom, so the particular kinds come before the plain number.
"""

import re
from collections.abc import Callable

from .prose import OPENERS

SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
).split()
TENS = "zero ten twenty thirty forty fifty sixty seventy eighty ninety".split()
SCALES = {10**12: "trillion", 10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}
MAX_DIGITS = 15  # a longer number is read digit by digit
IRREGULAR_ORDINALS = dict(
    one="first", two="second", three="third", five="fifth", eight="eighth", nine="ninth", twelve="twelfth"
)
ROMAN = dict(I=1, V=5, X=10, L=50)
MONTHS = "January February March April May June July August September October November December".split()
SHORT_SCALES = dict(k="thousand", m="million", mn="million", b="billion", bn="billion", tn="trillion")
CURRENCIES = {  # one, several, one hundredth, several hundredths
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
UNITS = {  # after a number; | stands where the plural takes an s
    "%": "percent", "¢": "cent|", "°C": "degree| Celsius", "°F": "degree| Fahrenheit", "°": "degree|",
    "km/h": "kilometer| per hour", "kph": "kilometer| per hour", "mph": "mile| per hour", "m/s": "meter| per second",
    "km": "kilometer|", "cm": "centimeter|", "mm": "millimeter|", "m": "meter|", "mi": "mile|", "ft": "feet",
    "kg": "kilogram|", "mg": "milligram|", "g": "gram|", "lb": "pound|", "lbs": "pound|", "oz": "ounce|",
    "ml": "milliliter|", "mL": "milliliter|", "hr": "hour|", "hrs": "hour|", "min": "minute|", "mins": "minute|",
    "sec": "second|", "ms": "millisecond|", "Hz": "hertz", "kHz": "kilohertz", "MHz": "megahertz", "GHz": "gigahertz",
    "kB": "kilobyte|", "KB": "kilobyte|", "MB": "megabyte|", "GB": "gigabyte|", "TB": "terabyte|", "dB": "decibel|",
    "kW": "kilowatt|", "kWh": "kilowatt hour|", "MW": "megawatt|",
}  # fmt: skip
TITLES = dict(  # before a name
    Mr="Mister", Mrs="Missus", Ms="Miz", Prof="Professor", Rev="Reverend", Fr="Father", Hon="Honorable",
    Gov="Governor", Sen="Senator", Rep="Representative", Pres="President", Gen="General", Col="Colonel", Maj="Major",
    Capt="Captain", Lt="Lieutenant", Sgt="Sergeant", Cpl="Corporal", Adm="Admiral", Mt="Mount", Ft="Fort",
)  # fmt: skip
LABELS = dict(  # before a number
    no="number", nos="numbers", vol="volume", ch="chapter", fig="figure", sec="section", p="page", pp="pages",
    ca="circa", est="established",
)  # fmt: skip
ABBREVIATIONS = {  # anywhere, with their full stop
    "Jr": "Junior", "Sr": "Senior", "Ave": "Avenue", "Blvd": "Boulevard", "Rd": "Road", "Dept": "Department",
    "dept": "department", "Univ": "University", "Inc": "Incorporated", "Ltd": "Limited", "Co": "Company",
    "Corp": "Corporation", "Bros": "Brothers", "approx": "approximately", "vs": "versus", "cf": "compare",
    "e.g": "for example", "E.g": "For example", "i.e": "that is", "Ph.D": "P.H.D", "Tue": "Tuesday", "Tues": "Tuesday",
    "Thu": "Thursday", "Thurs": "Thursday", "Fri": "Friday", "Mon": "Monday", "Wed": "Wednesday", "sq": "square",
}  # fmt: skip
FRACTION_SIGNS = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅛": "1/8"}

INTEGER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
NUMBER = rf"(?:{INTEGER}(?:\.\d+)?|(?<![\w.])\.\d+)"
START = r"(?<![\w.])(?<!\d,)"  # not in the middle of a word or a number
END = r"(?!\w|[.,]\d)"
YEAR = r"(?:1[0-9]|20)\d\d"
DAY = r"(?:0?[1-9]|[12]\d|3[01])"
MONTH = rf"(?:{'|'.join(MONTHS)})"
SHORT_MONTH = r"(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?"
MERIDIEM = r"(?i: ?([ap])(?:\.m\b\.?|m\b))"
NUMERAL = r"(?=[IVXL])L?X{0,3}(?:IX|IV|V?I{0,3})\b(?<=[IVXL])"
CURRENCY = f"[{''.join(CURRENCIES)}]"
SCALE = r"(?: (thousand|million|billion|trillion)\b|(?i:(k|mn?|bn?|tn))\b)"
UNIT = "|".join(map(re.escape, sorted(UNITS, key=len, reverse=True)))
# A number that is followed by one of these is a count, even if it could be a year.
COUNTED = r"(?: (?:people|men|women|children|feet|[a-z]{3,}(?<![aius'])s)\b)"
DATING = r"\b(?:[Ii]n|[Ss]ince|[Bb]y|[Ff]rom|[Uu]ntil|[Bb]efore|[Aa]fter|[Tt]he|year|and|to|[A-Z][a-z]+,?) $"


def cardinal(n: int) -> str:
    if n < 20:
        return SMALL[n]
    if n < 100:
        return TENS[n // 10] + (f"-{SMALL[n % 10]}" if n % 10 else "")
    scale = max(scale for scale in SCALES if scale <= n)
    count, rest = divmod(n, scale)
    return f"{cardinal(count)} {SCALES[scale]}" + (f" {cardinal(rest)}" if rest else "")


def digits(written: str) -> str:
    return " ".join(SMALL[int(digit)] for digit in written if digit.isdecimal())


def number(written: str) -> str:
    """A whole or decimal number. One with a leading zero is a code."""
    whole, point, decimals = written.replace(",", "").partition(".")
    is_code = len(whole) > MAX_DIGITS or whole.startswith("0") or not whole
    said = digits(whole) if is_code else cardinal(int(whole))
    return f"{said} point {digits(decimals)}".strip() if point else said


def ordinal(written: str) -> str:
    said = number(written.lstrip("0") or "0")
    last = re.split(r"[ -]", said)[-1]
    return said.removesuffix(last) + IRREGULAR_ORDINALS.get(last, re.sub("y$", "ie", last) + "th")


def _two_digits(n: int) -> str:
    """The second half of a year or a time."""
    return f"oh {cardinal(n)}" if n < 10 else cardinal(n)


def year(written: str) -> str:
    century, rest = divmod(int(written), 100)
    if century % 10 == 0 and rest < 10:  # 2005
        return cardinal(int(written))
    return f"{cardinal(century)} {_two_digits(rest) if rest else 'hundred'}"


def _year_or_count(match: re.Match[str]) -> str:
    before = match.string[max(match.start() - 12, 0) : match.start()]
    counted = re.compile(COUNTED).match(match.string, match.end()) and not re.search(DATING, before)
    return number(match[0]) if counted else year(match[0])


def _plural(match: re.Match[str]) -> str:
    """Of a decade, mostly."""
    said = year(match[1]) if re.fullmatch(YEAR, match[1]) else number(match[1])
    return re.sub("y$", "ie", said) + ("es" if said.endswith("x") else "s")


def _money(match: re.Match[str]) -> str:
    sign, amount, scale, short_scale, noun = match.groups()
    one, several, hundredth, hundredths = CURRENCIES[sign]
    whole, _, cents = amount.partition(".")
    before = match.string[max(match.start() - 4, 0) : match.start()]
    if noun and re.search(r"\b[Aa]n? $", before):  # a $5 bill
        several = one
    if scale or short_scale:
        return f"{number(amount)} {scale or SHORT_SCALES[short_scale.lower()]} {several}"
    if len(cents) not in (0, 2):
        return f"{number(amount)} {several}"
    parts = []
    if whole.strip("0") or not cents.strip("0"):
        parts.append(f"{number(whole or '0')} {one if whole == '1' else several}")
    if cents.strip("0"):
        parts.append(f"{cardinal(int(cents))} {hundredth if cents == '01' else hundredths}")
    return " and ".join(parts)


def _time(match: re.Match[str]) -> str:
    hours, minutes, seconds, meridiem = match.groups()
    said = cardinal(int(hours))
    if minutes and minutes != "00":
        said += f" {_two_digits(int(minutes))}"
    elif not meridiem:
        said += " o'clock" if 1 <= int(hours) <= 12 else " hundred"
    if seconds and seconds != "00":
        said += f" and {cardinal(int(seconds))} {'second' if seconds == '01' else 'seconds'}"
    return f"{said} {meridiem.upper()}.M" if meridiem else said


def _date(month: str, day: str, in_year: str) -> str:
    return f"{MONTHS[int(month) - 1]} {ordinal(day)}, {year(in_year)}"


def _slashed_date(match: re.Match[str]) -> str:
    """Where the order of day and month is open, the numbers are read in the order written."""
    first, second = int(match[1]), int(match[2])
    if first <= 12 < second:
        return _date(match[1], match[2], match[3])
    if second <= 12 < first:
        return _date(match[2], match[1], match[3])
    return f"{cardinal(first)}, {cardinal(second)}, {year(match[3])}"


def _fraction(match: re.Match[str]) -> str:
    whole, above, below = match.groups()
    if int(above) >= int(below):  # 24/7
        return match[0].replace("/", " ")
    part = {"2": "half", "4": "quarter"}.get(below, ordinal(below))
    if above != "1":
        said = f"{number(above)} {part}s"
    else:
        said = f"a {part}" if whole and below != "8" else f"one {part}"
    return f"{number(whole)} and {said}" if whole else said


def _measure(match: re.Match[str]) -> str:
    amount, joint, unit = match.groups()
    single = amount == "1" or joint == "-"  # a 5-km run
    name = UNITS[unit].replace("|", "" if single else "s")
    return f"{number(amount)} {'foot' if single and unit == 'ft' else name}"


def _roman(numeral: str) -> str:
    values = [ROMAN[letter] for letter in numeral]
    signed = (-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
    return str(sum(signed))


def _saint_or_street(match: re.Match[str]) -> str:
    """St. and Dr. are titles before a name, and roads after one."""
    before = match.string[max(match.start() - 40, 0) : match.start()]
    after = match.string[match.end() : match.end() + 20].lstrip()
    name_follows = after[:1].isupper() and not OPENERS.match(after)
    numbered = re.search(r"\d(st|nd|rd|th) $|\d ([A-Z][a-z]+ )+$", before)  # 5th St., 12 Oak Dr.
    capital = re.search(r"[A-Z][a-z]+ $", before)
    named = capital and not OPENERS.match(capital[0])
    title, road = {"St": ("Saint", "Street"), "Dr": ("Doctor", "Drive")}[match[1]]
    return road if (numbered or named) and not name_follows else title


def _month(match: re.Match[str]) -> str:
    return next(month for month in MONTHS if month.startswith(match[1]))


def _either(words: dict[str, str]) -> str:
    return "|".join(map(re.escape, words))


RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Abbreviations
    (r"\b(St|Dr)\b\.?", _saint_or_street),
    (rf"\b({_either(TITLES)})\.(?= ?[A-Z])|\b(Mr|Mrs|Ms|Prof|Mt)\b\.?", lambda m: TITLES[m[1] or m[2]] + " "),
    (rf"\b((?i:{_either(LABELS)}))\. ?(?=\d)", lambda m: LABELS[m[1].lower()] + " "),
    (rf"\b({_either(ABBREVIATIONS)})\.|\b(vs|Jr|Ltd)\b", lambda m: ABBREVIATIONS[m[1] or m[2]]),
    (rf"\b{SHORT_MONTH}(?= \d)", _month),
    (rf"(?<=\d ){SHORT_MONTH}", _month),
    (r"#(?=\d)", "number "),
    # The letter A, not the article
    (r"\b((?i:vitamin|plan|grade|type|class|section|option|letter|gate)) A\b", r"\1 eigh"),
    # Roman numerals: World War II, Henry VIII. A lone letter after a name is more often a word or an initial.
    (
        rf"\b(War|[Cc]hapter|Part|Book|Volume|Act|Scene|Section|Phase|Type) ({NUMERAL})",
        lambda m: f"{m[1]} {_roman(m[2])}",
    ),
    (rf"\b([A-Z][a-z]+) (?=[IVX]{{2}})({NUMERAL})", lambda m: f"{m[1]} the {ordinal(_roman(m[2]))}"),
    # Numbers that are not amounts: dates, telephone numbers, versions
    (rf"{START}({YEAR})-(0[1-9]|1[0-2])-({DAY}){END}", lambda m: _date(m[2], m[3], m[1])),
    (rf"{START}({DAY})/({DAY})/({YEAR}){END}", _slashed_date),
    (
        rf"{START}(?:(?:1-)?\d{{3}}-|\(\d{{3}}\) ?|(?!\d\d0-\d{{3}}0))\d{{3}}-\d{{4}}{END}",
        lambda m: ", ".join(map(digits, re.findall(r"\d+", m[0]))),
    ),
    (rf"\b((?i:call|dial)) (911|999|112){END}", lambda m: f"{m[1]} {digits(m[2])}"),
    (r"(?<!\d)\d+(?:\.\d+){2,}", lambda m: " " + " point ".join(map(number, m[0].split(".")))),
    # Ranges and signs
    (rf"{START}({YEAR})[-–](\d\d){END}", lambda m: f"{m[1]} to {_two_digits(int(m[2]))}"),
    (rf"({CURRENCY})({NUMBER})[-–]{CURRENCY}?(?=\d)", lambda m: f"{number(m[2])} to {m[1]}"),
    (r"(?<=[\d%])(?:-| ?– ?)(?=\d)", " to "),
    (rf"(?:(?<![^ (])[-–]|−)(?={CURRENCY}?\.?\d)", " minus "),
    # Times and days
    (rf"{START}([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?:{MERIDIEM}|(?!\d))", _time),
    (rf"{START}(0?\d|1[0-2])(?:\.([0-5]\d))?(){MERIDIEM}", _time),
    (r"(?<=\d):(?=\d)", " to "),
    (rf"\b({MONTH}) ({DAY}) to ({DAY}){END}", lambda m: f"{m[1]} {ordinal(m[2])} to {ordinal(m[3])}"),
    (rf"\b({MONTH}) ({DAY}){END}", lambda m: f"{m[1]} {ordinal(m[2])}"),
    (
        rf"(\b[Tt]he )?{START}({DAY})(?:st|nd|rd|th)? ({MONTH})\b",
        lambda m: f"{m[1] or 'the '}{ordinal(m[2])} of {m[3]}",
    ),
    # Amounts
    (rf"(?<![\d.,])({NUMBER}) ?({CURRENCY})(?! ?\d)", r"\2\1"),
    (rf"(?<=[A-Za-z])(?={CURRENCY}\d)", " "),
    (rf"({CURRENCY}) ?({NUMBER}){SCALE}?(?=( [a-z])?)", _money),
    (rf" ?({_either(FRACTION_SIGNS)})", lambda m: f" {FRACTION_SIGNS[m[1]]}"),
    (rf"{START}(?:(\d+) )?([1-9]\d?)/(\d|10|16|100){END}(?!/)", _fraction),
    (rf"{START}(\d)['′] ?(\d\d?)[\"″]", r"\1 foot \2"),
    (r"(?<=\d) ?[x×] ?(?=\d)", " by "),
    (r"(?<=\d)[x×](?!\w)", " times"),
    (rf"{START}(\d\d?)p\b", lambda m: "one penny" if m[1] == "1" else f"{m[1]} pence"),
    (rf"{START}({NUMBER})([ -]?)({UNIT})(?![\w'])(?:\.(?= [a-z]))?", _measure),
    (rf"{START}({NUMBER})(k|K|M|bn)\b", lambda m: f"{number(m[1])} {SHORT_SCALES[m[2].lower()]}"),
    (rf"{START}({INTEGER})(?i:st|nd|rd|th)\b", lambda m: ordinal(m[1])),
    (rf"['’]?{START}(\d{{2,4}})'?s\b", _plural),
    (rf"{START}{YEAR}{END}", _year_or_count),
    (r"(?<=[A-Za-z])(?=\d)|(?<=\d)(?=[A-Za-z])", " "),
    (NUMBER, lambda m: number(m[0])),
    # Signs between words. espeak would say "and slash or".
    (r"(?<=\w)/(?=\w)", " "),
    (r"&", " and "),
]
COMPILED = [(re.compile(pattern, re.ASCII), replacement) for pattern, replacement in RULES]


def write_out(sentence: str) -> str:
    """The sentence with words for its numbers and abbreviations.

    >>> write_out("Dr. Lee paid $20.50 on May 3, 1987.")
    'Doctor Lee paid twenty dollars and fifty cents on May third, nineteen eighty-seven.'
    """
    for pattern, replacement in COMPILED:
        sentence = pattern.sub(replacement, sentence)
    return " ".join(sentence.split())
