"""Keeps secrets out of what is stored and shown.

A command keeps only what is plainly harmless. Labels and messages are free text, so they lose only what is plainly a
secret. Redacting twice changes nothing more, which lets readers do it again for what an earlier release stored.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from itertools import groupby

HIDDEN = "..."

# Every text that `redact_text` changes matches one of these, once in lower case. Looking for them is far quicker.
SIGNS = ("@", r"\?", r"token\W", r"secret\W", "passw", r"key\W", "bearer ", "authorization")
_ANY_SIGN = re.compile("|".join(SIGNS))

# A match stops at quotes and backslashes, so that JSON stays JSON. Lengths are bounded, or long texts would take hours.
_UNBROKEN = r"""(?:[^\s"\\]|\\[u/])"""
_QUOTE = r"""(?:\\?["'])"""
_SECRET_NAME = (
    r"(?:(?i:secret|passw(?:or)?d|(?:api|access|secret|private)[_-]?key|(?:hf|hub|auth|access|api|session)[_-]?token)"
    r"|_TOKEN|_KEY|\bTOKEN)"
)
_SECRET_VALUE = rf"""{_QUOTE}?(?![-(,:=\]}}])(?P<secret>(?:(?!'){_UNBROKEN})+)"""
# Each pattern has a part that is quick to look for, which spares most prose the slow search.
_SECRETS_IN_TEXT = [
    (re.compile(part), re.compile(pattern))
    for pattern, part in {
        # One slash is what `Path` leaves of two. A password may hold a slash or an at sign that nobody escaped.
        rf"\w\w:(?:\\?/){{1,2}}(?P<secret>[^\s\"\\/:]{{0,2000}}:{_UNBROKEN}{{0,2000}}|[^\s\"\\/]{{1,2000}})@": "@",
        r"(?<![\w:.-])[\w.-]{1,100}:(?P<secret>[^\s\"\\/:@]{1,200})@"
        r"(?:(?:\d{1,3}\.){3}\d|[A-Za-z][\w-]{0,62}(?:\.[A-Za-z\d]|:\d))": "@",
        rf"\w:\\?/(?:(?!\?){_UNBROKEN}){{1,2000}}\?(?P<secret>{_UNBROKEN}+)": r":\\?/",
        rf"[\w/]\?(?P<secret>[\w.%-]{{1,100}}={_UNBROKEN}*|\.{{4,}})": r"\?[\w.%-]",
        rf"(?:\bBearer|(?i:authorization: ?(?:basic|bearer|token))) {_SECRET_VALUE}": "Bearer|: ?[BbTt]",
        rf"{_SECRET_NAME}(?:=|{_QUOTE}: ?(?={_QUOTE})){_SECRET_VALUE}": """=|":|':""",
        rf"--[\w-]{{0,60}}(?:token|secret|passw(?:or)?d|key)(?:[= ]|{_QUOTE}, ?(?={_QUOTE})){_SECRET_VALUE}": "--",
    }.items()
]

_HINT = re.compile(
    r"secret|passw|passph|passc|pwd|token(?!s|iz)|auth|cred|key|cookie|signature|private|bearer|login|session|header"
    r"|webhook|licen[cs]e|(?<![a-z])(?:pw|pin|otp|pat|psk|sas|sig|jwt|dsn|api|env|code|salt|user|access)(?![a-z])"
    r"|(?<!by)pass(?![a-z])",
    re.IGNORECASE,
)
_STRING = re.compile(r"""(?P<quote>\"\"\"|\'\'\'|["'])(?P<text>(?:\\.|[^\\\n])*?)(?P=quote)""")
_CODE = re.compile(rf"""(?:[^#"']+|{_STRING.pattern})*+""")
_COMMENT = re.compile(r"#.*")
# The name that a string is given to, as in `name: str = `, `name(`, `["name"] = `, `"name": ` and `"name", `.
_NAME_BEFORE_A_STRING = re.compile(r"""([\w-]+)["']?\]?\s*(?::\s*[\w.|\[\] ]+=|[:(,]|==?)\s*[bfru]{0,2}$""")
_GENERATED = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}|[A-Za-z\d]{30}")
_LOOKS_BACK = 120
_HINTING_LETTERS = "aHkKpPtuUwW"  # Secrets follow these short flags, as in `mysql -p`, `redis-cli -a` and `curl -u`.
_SETS_VARIABLES = ("env", "export", "-e", "-x")
_SHELL = re.compile(r"(?:.*/)?(?:ba|da|z|k)?sh")
_PYTHON = re.compile(r"(?:.*/)?python[\d.]*")
_SEPARATORS = ("&&", "||", ";")
_PROGRAM = re.compile(r"[\w./~+ -]+")
_SCRIPT = re.compile(r"(?!-)[\w./~+-]+\.(?:py|sh)")
_MODULE = re.compile(r"[a-z_][a-z_]{0,30}\d{0,2}(?:\.[a-z_]\w{0,30})*")
_NUMBER = re.compile(r"[-+]?(?:\d{1,10}\.?\d{0,10}|\.\d{1,10})(?:[eE][-+]?\d{1,3})?")
_URL = re.compile(r"[a-z][a-z\d+]{0,20}://(?:\.{3}@)?(?P<place>[^?]*)(?:\?\.{3})?")
# Words as people write them, such as resnet50, AdamW, 8B and c10d. Generated keys mix cases and digits, or are longer.
_WORD = re.compile(
    r"(?:[A-Z]?[a-z]{1,12}|[A-Z]{1,6})?\d{0,4}|[A-Z][a-z]{2,8}[A-Z]|\d{1,8}|\d{1,4}[A-Za-z]|[a-z]\d\d[a-z]"
)
_WORD_OF_A_NAME = re.compile(r"(?:[A-Z]?[a-z]{1,20}(?:[A-Z][a-z]{2,15}){0,3}|[A-Z]{1,15})?(?:\d{1,4}[a-z]?)?")
_LONGEST_SEGMENT = 24
# A lone word could be a password, so it is kept only if it is a well-known one, or the value of a well-known setting.
_PATH_OR_NUMBERS = re.compile(
    r".*/.*|.*\.(?:ya?ml|jsonl?|toml|ini|cfg|txt|log|[ct]sv|parquet|pth?|ckpt|bin|safetensors|np[yz]|h5|pkl|tar|gz|zip)"
    r"|(?:.*\..*|localhost|cuda):\d+|\[?(?:-?[\d.]{1,15}(?:,-?[\d.]{1,15})*)?\]?[kKMBG]?"
)
_KNOWN_WORD = re.compile(
    r"true|false|yes|no|on|off|none|null|auto|all|cpu|gpu|cuda|nccl|gloo|[bft][fp]\d\d|localhost"
    r"|python[\d.]*|(?:ba|da|z|k)?sh|torchrun|accelerate|deepspeed|srun|mpirun|uv|poetry|conda|pytest"
    r"|run|launch|fit|train|test|eval|evaluate|validate|predict|serve|generate",
    re.IGNORECASE,
)
_KNOWN_SETTING = re.compile(
    r"(?:^|[-_.=+])(?:model|arch|architecture|backbone|net|encoder|decoder|tokenizer|activation|norm|loss|opt|optim"
    r"|optimizer|sched|scheduler|schedule|dataset|data|split|task|config|recipe|preset|mode|method|algo|algorithm"
    r"|backend|device|accelerator|strategy|precision|dtype|amp|attn|attention|implementation|quantization|format"
    r"|size|level|dir|path|out|output)s?(?:[-_.](?:name|type))?=?$"
)


def redact_text(text: str, cover: Callable[[str], str] = lambda secret: HIDDEN) -> str:
    """Hide URLs' credentials and queries, and values that are named as secrets."""

    def covered(found: re.Match[str]) -> str:
        start, end = (at - found.start() for at in found.span("secret"))
        return found[0][:start] + cover(found["secret"]) + found[0][end:]

    if _ANY_SIGN.search(text.lower()):
        for part, pattern in _SECRETS_IN_TEXT:
            if part.search(text):
                text = pattern.sub(covered, text)
    return text


def redact_source(source: str) -> str:
    """Also hide Python's comments, and its strings that look generated or have a name which hints at a secret."""

    def covered(found: re.Match[str]) -> str:
        name = _NAME_BEFORE_A_STRING.search(source, max(found.start() - _LOOKS_BACK, 0), found.start())
        is_secret = (name and _HINT.search(name[1])) or _GENERATED.search(found["text"])
        return found["quote"] + HIDDEN + found["quote"] if is_secret and found["text"] else found[0]

    source = "\n".join(map(_without_comment, source.split("\n")))
    return redact_text(_STRING.sub(covered, source))


def _without_comment(line: str) -> str:
    """Go by the line alone, since a diff has no whole file to tokenize."""
    # On a line where a long string begins or ends, its quotes cannot be paired, so the first hash counts.
    is_unpaired = line.count('"""') % 2 or line.count("'''") % 2
    end = code.end() if not is_unpaired and (code := _CODE.match(line)) else 0
    return line[:end] + _COMMENT.sub(f"# {HIDDEN}", line[end:])


def redact_command(words: Sequence[str]) -> list[str]:
    """Hide every word of a command line that is not plainly harmless."""
    kept: list[str] = []
    is_hinted = is_logging_in = sets_variables = has_shell = False
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        is_a_secrets_place = is_hinted and before.startswith("--") and "=" not in before
        if (at == 0 or (at == 1 and _PYTHON.fullmatch(before))) and word[:1] != "-" and _PROGRAM.fullmatch(word):
            shown = word
        elif _SCRIPT.fullmatch(word) and not is_a_secrets_place:
            shown, is_hinted = word, False
        elif word.startswith("--") and _is_name(name := word.partition("=")[0]):
            shown = _argument(word, is_logging_in) if "=" in word else word
            is_hinted = bool(_HINT.search(name))
        elif re.fullmatch(r"-[A-Za-z]", word):
            shown, is_hinted = word, word[1] in _HINTING_LETTERS
        elif is_hinted:
            shown = HIDDEN
        elif re.match(r"-[A-Za-z]", word):
            is_flag = re.fullmatch(r"-.(?:[a-z]{1,2}|\d{1,4})", word) and word[1] not in _HINTING_LETTERS
            is_hinted = not (is_flag or (word[1] == "m" and _MODULE.fullmatch(word[2:]))) or bool(_HINT.search(word))
            shown = word[:2] + HIDDEN if is_hinted else word
        elif is_logging_in:
            shown = HIDDEN
        elif has_shell and re.fullmatch(r"-[a-z]{0,2}c", before):
            shown = _shell_script(word)
        elif word in ("login", "auth"):
            shown, is_logging_in = word, True
        elif word in _SETS_VARIABLES or (before == "-m" and _MODULE.fullmatch(word)):
            shown = word
        else:
            shown = _argument(word, sets_variables and "=" in word, before if before.startswith("--") else "")
            is_hinted = "=" not in word and bool(_HINT.search(word))
        has_shell |= bool(_SHELL.fullmatch(word))
        sets_variables = word.rpartition("/")[2] in _SETS_VARIABLES or (sets_variables and "=" in word)
        kept.append(shown)
    return kept


def _argument(word: str, hides_value: bool, flag: str = "") -> str:
    """Redact a value that may stand behind any number of names, as in `--set=optimizer.lr=0.1`."""
    names = ""
    while "=" in word and not _URL.match(word):
        name, _, word = word.partition("=")
        if not _is_name(name) or not word.strip("="):  # Base64 ends in equals signs too.
            return names + (f"{name}={HIDDEN}" if name.startswith("--") and not names else HIDDEN)
        names += f"{name}="
        if hides_value or _HINT.search(name) or re.search(r"(?<![\w-])[A-Z_][A-Z\d_]*$", name):
            return names + HIDDEN
    if url := _URL.fullmatch(redacted := redact_text(word)):
        return names + (redacted if _is_plain(url["place"]) else HIDDEN)
    setting = names or ("" if "=" in flag else flag)
    is_known = _PATH_OR_NUMBERS.fullmatch(word) or _KNOWN_WORD.fullmatch(word) or _KNOWN_SETTING.search(setting)
    return names + (word if _NUMBER.fullmatch(word) or (is_known and _is_plain(word)) else HIDDEN)


def _is_name(name: str) -> bool:
    return len(name) <= 100 and all(map(_WORD_OF_A_NAME.fullmatch, re.split(r"[-_.,+~]", name)))


def _is_plain(value: str) -> bool:
    """Whether it is short words, or a path or list of them. Only a number may follow a colon, as passwords often do."""
    segments = re.split(r"[/,]|:(?=\d{1,5}(?:[/,]|$))", value.removeprefix("~").removeprefix("[").removesuffix("]"))
    return not _HINT.search(value) and all(
        len(segment) <= _LONGEST_SEGMENT and all(map(_WORD.fullmatch, re.split(r"[-_.]", segment)))
        for segment in segments
    )


def _shell_script(script: str) -> str:
    """Redact each command, or all of a script with a pipe or substitution, where any word can become a password."""
    if re.search(r"[<>`()\n]|(?<!\|)\|(?!\|)", script):
        return HIDDEN
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        parts = [(is_between, list(words)) for is_between, words in groupby(lexer, _SEPARATORS.__contains__)]
    except ValueError:
        return HIDDEN
    # A first word is kept as a program's name, which a quoted sentence is not.
    if any(" " in words[0] and "=" not in words[0] for _, words in parts):
        return HIDDEN
    return " ".join(" ".join(words) if is_between else shlex.join(redact_command(words)) for is_between, words in parts)
