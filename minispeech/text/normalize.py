"""Text normalisation: numbers, signs, units and abbreviations, written out as they are said.

A rule is a pattern with its replacement: a template, or a function of the pattern's groups. Rules apply from top to
bottom, and most leave digits for the plain numbers at the end. A rule fires only where it is sure. An unclear form is
read literally, so "5m users" is "five M users".
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial

from .prose import CAPITAL, MONTHS, OPENER

Rule = tuple[str, str | Callable[..., str]]


def _table(entries: str) -> dict[str, str]:
    """From "written=said, written=said"."""
    return dict(re.findall(r"(\S+?)=([^,]+),?", entries))


def _any(words: dict[str, str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
).split()
TENS = "zero ten twenty thirty forty fifty sixty seventy eighty ninety".split()
SCALES = {
    1_000_000_000_000: "trillion",
    1_000_000_000: "billion",
    1_000_000: "million",
    1000: "thousand",
    100: "hundred",
}
MAX_DIGITS = 15  # a longer number is read digit by digit
IRREGULAR_ORDINALS = _table("one=first, two=second, three=third, five=fifth, eight=eighth, nine=ninth, twelve=twelfth")
ROMAN = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
SHORT_SCALES = _table("k=thousand, m=million, mm=million, mn=million, b=billion, bn=billion, t=trillion, tn=trillion")
CURRENCIES = {  # one, several, one hundredth, several hundredths
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
UNITS = _table(  # after a number; | stands where the plural takes an s
    "%=percent, ‰=per mille, ¢=cent|, °C=degree| Celsius, °F=degree| Fahrenheit, °=degree|, ′=foot|, ″=inch|, "
    "kph=kilometer| per hour, mph=mile| per hour, km=kilometer|, m=meter|, cm=centimeter|, mm=millimeter|, "
    "μm=micrometer|, nm=nanometer|, mi=mile|, yd=yard|, ft=foot|, kg=kilogram|, g=gram|, mg=milligram|, "
    "μg=microgram|, mcg=microgram|, ng=nanogram|, lb=pound|, lbs=pound|, oz=ounce|, L=liter|, l=liter|, dL=deciliter|, "
    "dl=deciliter|, ml=milliliter|, mL=milliliter|, μL=microliter|, μl=microliter|, tsp=teaspoon|, tbsp=tablespoon|, "
    "Tbsp=tablespoon|, mol=mole|, mmol=millimole|, "
    "mmHg=millimeter| of mercury, kcal=kilocalorie|, yr=year|, yrs=year|, hr=hour|, "
    "hrs=hour|, min=minute|, mins=minute|, sec=second|, secs=second|, ms=millisecond|, μs=microsecond|, Hz=hertz, "
    "kHz=kilohertz, MHz=megahertz, GHz=gigahertz, kB=kilobyte|, KB=kilobyte|, MB=megabyte|, GB=gigabyte|, "
    "TB=terabyte|, dB=decibel|, kW=kilowatt|, kWh=kilowatt hour|, MW=megawatt|, Ω=ohm|"
)
PERIODS = _table("s=second, h=hour, d=day, wk=week, mo=month")  # too short to be sure of, but after a slash
TITLES = _table(  # before a name
    "Mr=Mister, Mrs=Missus, Ms=Miz, Prof=Professor, Rev=Reverend, Fr=Father, Hon=Honorable, Gov=Governor, Sen=Senator, "
    "Rep=Representative, Pres=President, Gen=General, Col=Colonel, Maj=Major, Capt=Captain, Lt=Lieutenant, "
    "Sgt=Sergeant, Cpl=Corporal, Adm=Admiral, Mt=Mount, Ft=Fort"
)
LABELS = _table(  # before a number
    "no=number, nos=numbers, vol=volume, ch=chapter, fig=figure, sec=section, p=page, pp=pages, ca=circa, eq=equation"
)
ABBREVIATIONS = _table(  # with their full stop
    "Jr=Junior, Sr=Senior, Ave=Avenue, Blvd=Boulevard, Rd=Road, Dept=Department, dept=department, Univ=University, "
    "Inc=Incorporated, Ltd=Limited, Co=Company, Corp=Corporation, Bros=Brothers, approx=approximately, vs=versus, "
    "cf=compare, e.g=for example, E.g=For example, i.e=that is, Ph.D=P.H.D, Mon=Monday, Tue=Tuesday, Tues=Tuesday, "
    "Wed=Wednesday, Thu=Thursday, Thurs=Thursday, Fri=Friday, sq=square"
)
DAYS = _table("Mon=Monday, Tue=Tuesday, Wed=Wednesday, Thu=Thursday, Fri=Friday, Sat=Saturday, Sun=Sunday")
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+−")
ADDRESS_SIGNS = str.maketrans(
    {".": " dot ", "/": " slash ", ":": " colon ", "-": " dash ", "_": " underscore ", "?": " question mark "}
)

INTEGER = r"(?:\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!\d)|\d+)"  # 1,000,000 or India's 10,00,000
NUMBER = rf"(?:{INTEGER}(?:\.\d+)?|(?<![\w.])\.\d+)"
START = r"(?<![\w.])(?<!\d,)"  # not in the middle of a word or a number
END = r"(?!\w|[.,]\d)"
YEAR = r"(?:1[0-9]|20)\d\d"
DAY = r"(?:0?[1-9]|[12]\d|3[01])"
MONTH = "|".join(MONTHS)
SHORT_MONTH = r"(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?"
CALENDAR = rf"(?:{MONTH}|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|[A-Z][a-z]+day|Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b"
MERIDIEM = r"(?i: ?([ap])(?:\.m\b\.?|m\b))"
NUMERAL = r"(?=[IVXL])(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})\b(?<=[IVXLC])"
DIVISION = (
    "War|Chapter|Part|Book|Volume|Act|Scene|Section|Article|Title|Phase|Stage|Type|Class|Grade|Bowl|Appendix|Table|"
    "Figure|Episode|Schedule|Level"
)
MONARCH = (
    "Alexander|Alfonso|Benedict|Catherine|Charles|Clement|Constantine|Edward|Elizabeth|Ferdinand|Francis|Frederick|"
    "George|Gregory|Henry|Innocent|Ivan|James|John|Leo|Louis|Mary|Napoleon|Nicholas|Paul|Peter|Philip|Pius|Ramesses|"
    "Richard|Wilhelm|William|(?:King|Queen|Pope|Emperor|Empress|Tsar|Sultan|Pharaoh|Prince) [a-z]+"
)
CURRENCY = "[$£€₹¥]"
SCALE = rf"(?: (thousand|million|billion|trillion)\b|(?i:(?: (?=[bmt]n))?({_any(SHORT_SCALES)}))\b)"
UNIT = _any(UNITS)
PER = (
    rf"(?:{UNIT}|[shd]|wk|mo|second|minute|hour|day|night|week|month|year|person|head|user|unit|dose|share|serving)"
    r"(?![a-zA-Z])"
)
SUFFIX = rf"(?:{UNIT}|[ap]\.?m\.?|[AP]\.?M\.?|st|nd|rd|th|[skKMBx]|bn|AD|BCE?)"  # between a number and its range's dash
PLURAL = r"(?: (?:people|men|women|children|feet|[a-z]{3,}(?<![aius'])s)\b)"  # a number before one is a count
DATING = r"\b(?:[Ii]n|[Ss]ince|[Bb]y|[Ff]rom|[Uu]ntil|[Bb]efore|[Aa]fter|[Tt]he|year|and|to|[A-Z][a-z]+,?) "
OPERAND = r"(?:(?<=[\d)%²³])|(?<=\b[a-z])|(?<=\d[a-z]))"
# What follows an operator in an equation. Elsewhere - and / are seldom minus and divided by.
EQUATION = r"(?=(?:[-−+*×x/^ ().,\d²³]|\b[a-z]\b){1,40}(?:=|equals|is -?\d))"
COMMON_CAPITALS = (
    "THE|AN|AND|AS|OF|TO|ON|IN|IF|BY|NO|SO|AT|IS|WAS|ARE|WERE|BE|HAD|HAS|NOT|DO|DID|FOR|WITH|YOU|HE|SHE|WE|MY|HIS|HER|"
    "THIS|THAT|ALL|WHEN|BUT|CAN|WILL|WOULD|COULD|MUST|BEGAN|CAME|TOOK|SEEMS|"
    "IT'S|LET|UNTIL|ONCE|THERE|THEY|WHAT|HOW|FROM|[A-Z]{3,}ED"
)


def cardinal(n: int) -> str:
    if n < 20:
        return SMALL[n]
    if n < 100:
        tens, units = divmod(n, 10)
        return f"{TENS[tens]}-{SMALL[units]}".removesuffix("-zero")
    scale = max(scale for scale in SCALES if scale <= n)
    count, rest = divmod(n, scale)
    return f"{cardinal(count)} {SCALES[scale]} {cardinal(rest)}".removesuffix(" zero")


def digits(written: str) -> str:
    return " ".join(SMALL[int(digit)] for digit in re.findall(r"\d", written))


def number(written: str) -> str:
    """A whole or decimal number. One with a leading zero is a code."""
    whole, point, decimals = written.replace(",", "").partition(".")
    is_amount = re.fullmatch(rf"[1-9]\d{{,{MAX_DIGITS - 1}}}", whole)
    said = cardinal(int(whole)) if is_amount else digits(whole)
    return f"{said} point {digits(decimals)}" if point else said


def ordinal(written: str) -> str:
    said = number(re.sub(r"^0+\B", "", written))
    *_, last = re.split("[ -]", said)
    regular = re.sub("y$", "ie", last) + "th"
    return said.removesuffix(last) + IRREGULAR_ORDINALS.get(last, regular)


def _pair(written: str) -> str:
    """The second half of a year or a time."""
    return number(written).replace("zero", "oh")


def year(written: str) -> str:
    if re.match(".00", written):  # 2005
        return number(written)
    second_half = _pair(written[2:]).replace("oh oh", "hundred")
    return f"{number(written[:2])} {second_half}"


def _plural(written: str) -> str:
    said = year(written) if re.fullmatch(YEAR, written) else number(written)
    return re.sub("y$", "ie", said) + "s"


def _roman(numeral: str) -> str:
    total = 0
    largest = 0
    for letter in reversed(numeral.upper()):
        value = ROMAN[letter]
        total += value if value >= largest else -value
        largest = max(largest, value)
    return str(total)


def _money(article: str, sign: str, amount: str, scale: str, short_scale: str, noun: str) -> str:
    one, several, hundredth, hundredths = CURRENCIES[sign]
    if article and noun:  # a $5 bill
        several = one
    if scale := SHORT_SCALES.get(short_scale.lower(), scale):
        return f"{article} {number(amount)} {scale} {several} "
    whole, _, cents = re.sub(r"\.00$", "", amount).partition(".")
    if len(cents) not in (0, 2):
        return f"{article} {number(amount)} {several} "
    parts = []
    if whole.strip("0") or not cents:
        parts.append(f"{number(whole or '0')} {one if whole == '1' else several}")
    if cents:
        parts.append(f"{cardinal(int(cents))} {hundredth if cents == '01' else hundredths}")
    return f"{article} {' and '.join(parts)} "


def _time(hours: str, minutes: str, seconds: str, meridiem: str) -> str:
    said = cardinal(int(hours))
    if minutes.strip("0"):
        said += f" {_pair(minutes)}"
    elif not meridiem:
        said += " o'clock" if 1 <= int(hours) <= 12 else " hundred"
    if seconds.strip("0"):
        said += f" and {int(seconds)} sec"
    return f"{said} {meridiem.upper()}.M" if meridiem else f"{said} "


def _date(in_year: str, month: str, day: str) -> str:
    return f"{MONTHS[int(month) - 1]} {day}, {in_year}"


def _day_and_month(first: str, _separator: str, second: str, in_year: str) -> str:
    """Where the order of day and month is open, the numbers are read in the order written."""
    month, day = sorted([int(first), int(second)])
    if month <= 12 < day:
        return _date(in_year, str(month), str(day))
    return f"{int(first)}, {int(second)}, {in_year}"


def _range(first: str, dash: str, second: str) -> str:
    """A range rises, and a score has small numbers and no spaces. Any other pair may be a code or a difference."""
    is_score = len(first + dash + second) <= len("110-100") and dash != " - "
    rises = float(first.replace(",", "")) < float(second.replace(",", ""))
    return f"{first} to {second}" if rises or is_score else f"{first} dash {second}"


def _years(first: str, last: str) -> str:
    """1914-18 is a range. 2020-03 is not."""
    return f"{first} {'to' if first[2:] < last else 'dash'} {_pair(last)}"


def _fraction(whole: str, above: str, below: str) -> str:
    if int(above) >= int(below):
        return f"{whole} {above}/{below}"
    part = {"2": "half", "4": "quarter"}.get(below, ordinal(below))
    said = f"one {part}" if above == "1" else f"{above} {part}s"
    return re.sub("and one (?!e)", "and a ", f"{whole} and {said}") if whole else said


def _unit(unit: str, is_plural: bool = False) -> str:
    name = UNITS.get(unit, unit).replace("|", "s" if is_plural else "")
    return name.replace("foots", "feet").replace("inchs", "inches")


def _measure(fraction: str, amount: str, joint: str, unit: str, power: str) -> str:
    is_single = fraction or amount == "1" or joint == "-"  # a 5-km run
    shape = {"²": "square", "³": "cubic"}.get(power, "")
    return f"{fraction} {number(amount)} {shape} {_unit(unit, not is_single)} "


def _rate(amount: str, units: str) -> str:
    return amount + " per ".join(_unit(PERIODS.get(unit, unit)) for unit in re.split(" ?/ ?", units))


def _spaced(code: str) -> str:
    """A telephone number or a code, to be read digit by digit."""
    return ", ".join(map(" ".join, re.findall(r"\d+", code)))


def _month(start: str) -> str:
    return next(month for month in MONTHS if month.startswith(start))


WORDS: list[Rule] = [
    # Web and mail addresses, in which no sign has its usual sense
    (
        r"\b((?:[a-z]{2,9}://|www\.|[\w.-]{1,64}@(?=[\w-]+\.)|\w+\.(?:com|org|net|gov|edu|io)/)(?:\S*[\w/])?)",
        lambda address: address.translate(ADDRESS_SIGNS),
    ),
    # Roman numerals. A lone letter is more often a word or an initial, and IV a drip. espeak would say "roman four".
    (rf"\b((?i:{DIVISION}) )(?=\w\w)((?i:{NUMERAL}))", lambda label, numeral: label + _roman(numeral)),
    (
        rf"((?<![Tt]he )\b(?=[A-Z])(?i:{DIVISION}) |^(?:chapter|part|book) (?![IV]))"
        r"((?i:[IV])\b(?!['.-]\w)|(?<=ter |TER )X\b)",
        lambda label, numeral: label + _roman(numeral),
    ),
    (
        rf"\b((?i:{MONARCH})|(?<=[a-z] )[A-Z][a-z]+ [A-Z][a-z]+(?= III?\b)) "
        rf"(?!IV (?:fluid|drip|line|anti))((?i:(?=[IVX]{{2}}){NUMERAL})|V\b(?!\. ?\w)|I(?= of |'s| was crowned))",
        lambda name, numeral: f"{name} the {_roman(numeral)}th",
    ),
    (r"\b(?<!\()(?!^IV\.$)(?i:iv)\b", "I.V"),
    (r"\bWW(II?)\b", lambda numeral: f"World War {len(numeral)}"),
    (r"\bXX(X?)\b", r"X \1 X"),
    (rf"\b(?<!')(?=[IVX]{{2}}|i[ivx]|vii|x[iv][iv]|vi\)|xi\))((?i:{NUMERAL}))", _roman),
    # Words in capitals. espeak spells the short ones, as it should only in an initialism.
    (
        rf"\b((?:[A-Z']+ ){{,9}}(?:(?:{COMMON_CAPITALS}) [A-Z']{{2,}}|[A-Z]{{2,}} (?:{COMMON_CAPITALS})"
        r"|[A-Z]{4,} (?:US|IT)$)(?:,? [A-Z']+\b)*"
        r"|YES|^IT(?= (?:was|had|seemed|began)\b)|OH(?=[,!])|END|RUN|NEW|OFF|BIG|BAD|TOO)\b",
        str.lower,
    ),
    (r"\bthe us\b(?!-)", "the U.S"),
    # The letter A, not the article
    (r"\b((?i:vitamin|plan|grade|type|class|section|option|letter|gate|hepatitis|series)) A\b", r"\1 eigh"),
    # Abbreviations. St. and Dr. are titles before a name, and roads after one.
    (rf"((?:\d(?:st|nd|rd|th)|\b(?!{OPENER})[A-Z][a-z]+) )St\b(?!\.? (?!{OPENER}){CAPITAL})\.?", r"\1Street"),
    (rf"((?:\d(?:st|nd|rd|th)|\b(?!{OPENER})[A-Z][a-z]+) )Dr\b(?!\.? (?!{OPENER}){CAPITAL})\.?", r"\1Drive"),
    (r"\bSt\b\.?", "Saint "),
    (r"\bDr\b\.?", "Doctor "),
    (rf"\b({_any(TITLES)})(?:\.(?= ?{CAPITAL})|(?<=Mr|Ms|Mt|rs|of)\b\.?)", lambda title: f"{TITLES[title]} "),
    (rf"\b(?<!\d )((?i:{_any(LABELS)}))\. ?(?=\d)", lambda label: f"{LABELS[label.casefold()]} "),
    (rf"\b([Ee])st\. (?={YEAR}(?:[,.)]|$))", r"\1stablished "),
    (rf"\b(?!(?:Sr|Co)\. {CAPITAL})({_any(ABBREVIATIONS)})(?:\.|(?<=vs|Jr|td|sq)\b)", ABBREVIATIONS.__getitem__),
    (rf"\b({CALENDAR}\.?(?: \d\d?)?)(?:-| ?– ?)(?={CALENDAR})", r"\1 to "),
    (r"\b(Mon|Tue|Wed|Thu) to (Thu|Fri|Sat|Sun)\b", lambda first, last: f"{DAYS[first]} to {DAYS[last]}"),
    (rf"\b{SHORT_MONTH}(?= \d| to {CALENDAR})", _month),
    (rf"(?<=\d ){SHORT_MONTH}", _month),
    (r"\bw/o\b", "without"),
    (r"\bw/ ", "with "),
    (r"\b([A-Z])–(?=[A-Z]\b)", r"\1 to "),
    (r"\b(AB|[A-DO])-(?=[.,;)]|$| (?!and |or |to ))", r"\1 minus"),  # a grade or a blood group
]
NUMBERS_AND_SIGNS: list[Rule] = [
    (r"#(?=\d)|№", " number "),
    (r"(?<![\d.])(\d{1,3})\.(\d{3}),(?=\d\d\b)", r"\1,\2."),  # 1.234,56
    # Numbers that are not amounts: dates, telephone numbers, codes, versions
    (rf"{START}({YEAR})[-/](0[1-9]|1[0-2])[-/]({DAY})(?:{END}|T(?=\d))", lambda *parts: f"{_date(*parts)} "),
    (rf"{START}({DAY})([-/.])({DAY})\2({YEAR}){END}", _day_and_month),
    (r"(?<=\b[Cc]all |\b[Dd]ial )(911|999|112)\b(?![.,-]\d)", digits),
    (
        r"(?i)\b((?:call|dial|(?:tele)?phone|tel|fax|mobile|pin|zip|code|number is)"
        r"(?: us| me| is| at| on|[.:]){,3} )"
        r"((?=(?:[ .-]?\d){5})\d+(?:[ /-]\d+|\.\d{3,})*)\b(?![.,]\d)",
        lambda cue, code: cue + _spaced(code),
    ),
    (
        rf"{START}(?=(?:[-. ()]{{,2}}\d){{7}})(?!(?:{YEAR}[ -])+{YEAR}\b)("
        r"(?:(?<=\+)\d+|\(\d{2,5}\)|0\d+)(?:[ -]?\(\d+\) ?\d+|[-. ]?\d+)+"  # +44 20 7946 0958, (020) 7946 0958
        r"|\d{3,4}(?:[ .]\d{3,4})+[ .]\d{4}|\d+(?:-\d+){2,}"  # 555 123 4567, 978-0-306-40615-7
        rf"|\d{{3}}-\d{{3}}[1-9]|\d{{3}}[- ]0\d{{3}}|\d{{5}}-\d{{4}}|\d{{5}} \d{{5}}){END}",
        _spaced,
    ),
    (r"\b(1-8\d\d)-(?=[A-Z])", lambda code: f"{_spaced(code)}, "),
    (rf"{START}({DAY})-{SHORT_MONTH}-(?=\d)", lambda day, month: f"{day} {_month(month)} "),
    (r"(?<![\d.])(\d+(?:-\d+){2,})(?!\.\d)", lambda groups: groups.replace("-", ", ")),
    (r"(?<!\d)(\d+(?:\.\d+){2,})", lambda version: " " + version.replace(".", " point ")),
    # Arithmetic
    (r"(?<=\d)[eE](?=[-−+]\d)|(?<=\.\d)[eE](?=\d)|(?<=\.\d\d)[eE](?=\d)", " × 10^"),
    (rf"{OPERAND} ?[-–] ?(?=[\d(]|[a-z]\b){EQUATION}", " minus "),
    (r"(?<=\d) - (?=\d+(?:\?| [+*×÷] ))|(?<=[+*×÷] \d) - ", " minus "),
    (rf"{OPERAND}(?: / |/(?=\d+=)){EQUATION}", " divided by "),
    (r"(?<=\d) ?x ?(?=10[⁰-⁻¹²³^]|[\d.]+ ?(?:[km]?g|m[lL]|oz)\b)", " times "),
    (r"(?<=\d) ?\*\* ?(?=\d)", "^"),
    (r"(?<=\d)!(?= ?=)", " factorial"),
    (rf"(?<=\d) x (?=\d){EQUATION}|{OPERAND}(?: [*·] |[*⋅∙](?=[\d(]|[a-z]\b))|⋅", " times "),
    (r"(?<!\b0)(?<=\d) ?x ?(?=\d)", " by "),
    (r"(?<=\d)x(?!\w| ?[-−+=]| minus)", " times"),
    (r"\+/?[-−](?= ?\d)", "±"),
    (r"-+>|=>", "→"),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"!=", "≠"),
    (r"={2,}", "="),
    (r"<+", " less than "),
    (r">+", " greater than "),
    (r"(?<=\d) ?[~〜] ?(?=\d)", " to "),
    (rf"[~∼](?= ?[-−]?{CURRENCY}?\.?\d)", " about "),
    (
        r"\bA(?=\d|[/&+]| (?:[+=]|minus|times) )|(?<=[\d/&])A\b"
        r"|\ba(?=[+=]| (?:[+=≤≥≠] |(?:minus|times| less than| greater than) +[a-z\d]\b))",
        " eigh ",
    ),
    # Fractions, ranges and signs
    (r"\b(on|by|until|due|rated|scored?) (\d\d?)/(?=\d\d?\b(?! of| [a-z]+s\b| cup| inch))", r"\1 \2 slash "),
    (r"([-−]\d+)[-–](?=[-−+]\d)", r"\1 to "),
    (r"(?<=\d)--(?=\d)", "–"),
    (r"(?<=\d)-(?=\d\d?/\d)(?<!/\d-)", " "),
    (rf"{START}({YEAR})[-–](\d\d){END}", _years),
    (
        rf"({CURRENCY})({NUMBER})(?:-| ?– ?| - (?={CURRENCY})){CURRENCY}?(?=\d)",
        lambda sign, first: f"{number(first)} to {sign}",
    ),
    (rf"(\d ?{SUFFIX}|illion|:\d\d|/\d|noon)(?:-| ?– ?| - )(?=[-−]?{CURRENCY}?\d|noon|midnight)", r"\1 to "),
    (rf"({YEAR})(?:-| ?– ?)(?=present|now|today)", r"\1 to "),
    (rf"(?<![\w.,-])({NUMBER})(-| - | ?– ?)(?!0\d{{2}})({NUMBER})", _range),
    (r"(?<=\d)[-–](?=\d)", " dash "),
    (rf"(?:(?<![\w%°)\]'.!?-])(?<!\w[\"”])[-–]|−)(?={CURRENCY}?\.?\d)", " minus "),
    (rf"({CURRENCY}) minus ", r" minus \1"),
    # Times and days
    (r"(?i)\b((?:ratio|scale|odds|dilut\w+)(?: of| is| was| are| were)? \d+):(?=\d)", r"\1 to "),
    (r"(?<=\d):(?=\d+ (?:ratio|scale|odds|dilution))", " to "),
    (r"\b((?:Genesis|Exodus|Psalms?|Isaiah|Matthew|Mark|Luke|John|Acts|Romans|Corinthians) \d+):(?=\d)", r"\1, "),
    (rf"{START}([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?:{MERIDIEM}|(?!\.?\d))", _time),
    (rf"{START}(0?\d|1[0-2])(?:\.([0-5]\d))?(){MERIDIEM}", _time),
    (r"(?<=\d):(?=\d\d\.\d)", ", "),
    (r"(?<=point \d):(?=\d{4}\b)", " colon "),
    (r"(?<=\d):(?=\d)", " to "),
    (rf"\b((?:{MONTH}) {DAY}) to ({DAY}){END}", r"\1th to \2th"),
    (rf"\b((?<![Ii]n )(?:{MONTH}) {DAY}){END}", r"\1th"),
    (rf"{START}({DAY}) to (?={DAY} (?:{MONTH})\b)", r"the \1th to "),
    (rf"(?:\b[Tt]he )?{START}({DAY})(?:st|nd|rd|th)? ({MONTH})\b", r"the \1th of \2"),
    # Rates, money and measures
    (rf"([\d⁰-⁹¹²³][ -]?[a-zA-Zμ%]{{,12}}|\b(?:km|mg|kg))((?: ?/ ?{PER})+)", _rate),
    (r"(?<=per )(meter|centimeter|kilometer|foot|second)²", r"\1 squared"),
    (rf"({CURRENCY}{NUMBER}[kKM]?)/(?=[a-z])", r"\1 per "),
    (rf"(?<![\d.,])({NUMBER}) ?({CURRENCY})(?! ?\d)", r"\2\1"),
    (rf"(\b[Aa]n? )?({CURRENCY}) ?({NUMBER}){SCALE}?(?=( [a-z])?)", _money),
    (r"(?<=\d) ?[°º] ?(?=[CF]\b)", "°"),
    (r"° ?(\d+)['′](?: ?([\d.]+)[\"″])?", lambda minutes, seconds: f"° {minutes} min {seconds and f'{seconds} sec'} "),
    (rf"{START}(\d)['′] ?(\d\d?)(?:[\"″”]|'')", r"\1 foot \2"),
    (r"^([^\"“]*\d)[\"”](?= [a-z])", r"\1″"),
    (r"(?<=\d) ?in\.(?= [a-z])", "″"),
    (rf"{START}(?:(\d+) )?(?<!/)([1-9]\d?)/(\d|10|16|32|100)(?![\d/]|[.,]\d)(?:(?:rd|th)s?\b)?", _fraction),
    (r"\b(24(?=/7)|9(?=/11)|50(?=/50)|20(?=/20))/(?=\d\d?\b)", r"\1 "),
    (r"\b([12]\d\d|9\d)/(?=[4-9]\d\b|1[01]\d\b)", r"\1 over "),
    (r"(?<=\d)/(?=\d)", " slash "),
    (
        rf"(?<=\d) ?m(?={PLURAL})|(?<=\d)m\b(?![²³]| (?:per|long|tall|high|wide|deep|away|above|below|race|sprint))",
        "-M",
    ),
    (r"(?i)\b((?:apt|apartment|flat|room|seat|size|gate|row|figure|table)\.? \d+)(?=[gl]\b)", r"\1, "),
    (r"\b([2-6])g(?= (?:network|phone|signal|service|coverage|data))", r"\1G"),
    (
        rf"(?:\b((?<!and )one (?:half|third|quarter|eighth))|{START}({NUMBER}))([ -]?)({UNIT})([²³]?)"
        r"(?!(?<=[a-zA-Z])[\w'])(?:\.(?= [a-z(]))?",
        _measure,
    ),
    (
        rf"\b(half|thirds?|quarters?|eighths?|square|cubic) ?({UNIT})(?!\w)",
        lambda part, unit: f"{part} {_unit(unit, is_plural=True)}",
    ),
    (
        rf"{START}(?!401k|[48]K)({NUMBER})(bn\b|[kKM](?={PLURAL}))",
        lambda amount, scale: f"{number(amount)} {SHORT_SCALES[scale.lower()]}",
    ),
    # Powers
    (r"(?<=[\w)])(?:²|\^2)(?![\d⁰-⁹¹²³]|\.\d)(?<![a-z]{3}²)", " squared "),
    (r"(?<=[\w)])(?:³|\^3)(?![\d⁰-⁹¹²³]|\.\d)(?<![a-z]{3}³)", " cubed "),
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))(?=[⁰-⁻¹²³])", "^"),
    (r"(?<=[\w)]) ?\^ ?(?=[-−+(\d⁰-⁻¹²³]|[a-z]\b| minus)", " to the power of "),
    (r"([⁰⁴-⁻¹²³]+)", lambda raised: " " + raised.translate(SUPERSCRIPTS)),
    # Plain numbers
    (rf"{START}({INTEGER})(?i:st|nd|rd|th)\b", ordinal),
    (r"\b((?:for|wait|every|after|in|within|takes|took|\d+-M) \d{1,3})s\b", r"\1 S"),
    (rf"'?{START}(\d{{1,3}}0|7\d7|\d+,000)'?s\b", _plural),
    (
        rf"({DATING})?{START}({YEAR}){END}(?=({PLURAL})?)",
        lambda dating, written, plural: dating + (number(written) if plural and not dating else year(written)),
    ),
    (r"(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d]|\.\d+\.)", " "),
    (r"(?<=[^\W\d])\.(?=\d)", " point "),
    (rf"({NUMBER})", number),
    # Signs between words. espeak would say "and slash or".
    (r"(?<=[a-z]{2}s) ?/ ?(?=(?:second|minute|hour|day|week|month|year)\b)", " per "),
    (r"(?<=grams|.gram) ?/ ?(?=\w)", " per "),
    (r"(?<=\w\w)/(?=\w\w)", " "),
    (r"&", " and "),
    (r" (?=[,.;:!?)](?!\w)|'s\b|-[a-z])", ""),
]

RANGE = "‒"  # the figure dash, for one that is known to stand in a range
# In other languages espeak reads the numbers, but drops these signs or says them in English.
SIGNS = {
    "de": _table("−=minus, ‒=bis, <=kleiner als, >=größer als, ×=mal, /=Schrägstrich, ‰=Promille"),
    "es": _table("−=menos, ‒=a, <=menor que, >=mayor que, ≤=como máximo, ≥=como mínimo, ×=por, ÷=entre, ±=más menos"),
    "fr": _table(
        "−=moins, ‒=à, <=inférieur à, >=supérieur à, ≤=au plus, ≥=au moins, ×=fois, ==égale, /=sur, §=paragraphe, "
        "№=numéro"
    ),
    "it": _table("−=meno, ‒=a, <=minore di, >=maggiore di, ×=per"),
    "pt": _table("−=menos, ‒=a, <=menor que, >=maior que, ×=vezes"),
    "nl": _table("−=min, ‒=tot, <=kleiner dan, >=groter dan, ×=keer"),
    "ru": _table(
        "−=минус, ‒=до, <=меньше, >=больше, ≤=не больше, ≥=не меньше, ×=на, °=градусов, €=евро, £=фунтов, ₽=рублей, "
        "§=параграф, ±=плюс минус"
    ),
    "ar": _table("−=ناقص, ‒=إلى, <=أقل من, >=أكبر من, ×=في, +=زائد, ==يساوي, %=بالمئة, ٪=بالمئة, °=درجة"),
    "hi": _table("−=माइनस, ‒=से, <=से कम, >=से अधिक, ×=गुणा, °=डिग्री, ₹=रुपये, €=यूरो"),
    "vi": _table("−=âm, ‒=đến, <=nhỏ hơn, >=lớn hơn, ×=nhân, °=độ, ₫=đồng, €=ơ rô, /=trên"),
    "cmn": _table("−=负, ‒=到, <=小于, >=大于, ×=乘, ÷=除以, +=加, ==等于, %=百分之, °=度, ¥=元, €=欧元, $=美元"),
    "ja": _table(
        "−=マイナス, ‒=から, <=しょうなり, >=だいなり, ×=かける, +=たす, ==イコール, %=パーセント, °=ど, ¥=えん"
    ),
}
GERMAN_ORDINALS = (
    "nullte erste zweite dritte vierte fünfte sechste siebte achte neunte zehnte elfte zwölfte dreizehnte vierzehnte "
    "fünfzehnte sechzehnte siebzehnte achtzehnte neunzehnte zwanzigste einundzwanzigste zweiundzwanzigste "
    "dreiundzwanzigste vierundzwanzigste fünfundzwanzigste sechsundzwanzigste siebenundzwanzigste achtundzwanzigste "
    "neunundzwanzigste dreißigste einunddreißigste"
).split()
# Rules for every language but English, and then for one.
OTHER: list[Rule] = [
    (r"(?<=\d)٬", ""),
    (r"(?<=\d)٫", "."),
    (r"((?:(?<=\+)\d+|(?<![\d.,])(?<!\d )0\d{2,})(?:[ /-]\d{3,}|[ -]\d\d(?=[ -]\d))+)", _spaced),
    (r"(?<![A-Za-z\d%°)-])[-–](?=\d)(?<![^\W\u3040-\u9fff][-–])|(?<=\d) - (?=[\d ]+=)", "−"),
    (r"(?<![\d.,+])(?<!\d )([1-9]\d{,2}) (?=\d{3}(?! ?\d))", r"\1"),
    (r"(?<=[\d)]) ?\* ?(?=[\d(])", "×"),
    (r"\b(?<![.,-])(\d{1,4}) ?[-–~〜] ?(?=[1-9]\d{,3}\b(?!-)|[1-9]\d{,3}[\u3040-\u9fff])", rf"\1{RANGE}"),
    (r"([$£€₹¥]) ?(\d+(?:[.,]\d+)*)", r"\2 \1"),
    (rf"\b(?=[IVX]{{2}})({NUMERAL}|[IVX]+(?=e\b))", _roman),
    (r"\b([A-ZÀ-ÞА-Я]{2,}(?: [A-ZÀ-ÞА-Я]+){2,})\b", str.lower),
]
ONE_LANGUAGE: dict[str, list[Rule]] = {
    "cmn": [(r"([\d.]+) ?%", r"%\1"), (r"(\d{4})(?=年)", " ".join)],
    "de": [
        (
            r"\b((?i:am|im|vom|zum|zur|beim|dem|den|des|\w*einem) )([12]?\d|3[01])\. ",
            lambda article, day: f"{article}{GERMAN_ORDINALS[int(day)]}n ",
        ),
        (r"(?<=\d:\d\d) Uhr", ""),  # espeak says it between the hour and the minutes
        (r"(\d\. \w)", str.lower),  # espeak reads an ordinal only before a small letter
    ],
    "es": [(r"(?<=\d)\.(?=[ºª])", "")],
    "fr": [(r"(?<=\d)e\b", "ème"), (r"\b[Nn][°º] ?(?=\d)", "№")],
    "he": [("־", " "), (r"[\u0591-\u05c7]", "")],  # espeak spells many a word that has vowel points
    "hi": [(r"([<>]) ?([\d.]+)", r"\2 \1")],
    "vi": [("-", " ")],  # espeak crashes on a hyphen after a silent mark
    "ja": [(r"([A-Za-z]+)", r" \1 "), ("・", " ")],
}


def _replace(replacement: Callable[..., str], match: re.Match[str]) -> str:
    return replacement(*match.groups(""))


def _apply(rules: list[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, partial(_replace, replacement) if callable(replacement) else replacement, text)
    return text


@lru_cache(maxsize=4096)  # a corpus is read several times as training starts
def write_out(sentence: str, language: str = "en") -> str:
    """The sentence with words for what espeak would misread or drop.

    >>> write_out("Dr. Lee paid $20.50 on May 3, 1987.")
    'Doctor Lee paid twenty dollars and fifty cents on May third, nineteen eighty-seven.'
    """
    language, *_ = language.split("-")
    if language != "en":
        sentence = _apply(OTHER + ONE_LANGUAGE.get(language, []), sentence)
    elif re.search(r"[^A-Za-z ,.;:!?'\"-]", sentence := _apply(WORDS, sentence)):
        sentence = _apply(NUMBERS_AND_SIGNS, sentence)
    for sign, said in SIGNS.get(language, {"−": "minus"}).items():
        sentence = sentence.replace(sign, f" {said} ")
    return " ".join(sentence.replace(RANGE, "-").split())
