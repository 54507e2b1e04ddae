"""Printing text that may come from a model or a file.

Characters that could drive the terminal, reorder a line or hide text in it are spelled out, as Python would write them.
Prose keeps the invisible characters that its script needs. In a name or a message every one of them is spelled out,
since two names that differ must not look alike.
"""

import re
import sys
import unicodedata

# Controls, format characters, surrogates, and the separators of lines and paragraphs.
_HIDDEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
# The rest of what Unicode lets a font draw as nothing: fillers, variation selectors, and code points kept for more.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8\U000e0000-\U000e0fff]"
)
_SELECTOR = "[\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]"
_PART_OF_PROSE = "|".join(
    (
        "[\u00ad\u200c\u200d]",  # the soft hyphen, and the joiners of emoji and of Arabic and Indic scripts
        "[\u061c\u200e\u200f]",  # marks of direction, which act like a letter and so cannot reverse a run of text
        "[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2]",  # signs of Arabic and Syriac, which are visible
        "(?<![\x00-\x7f])\u200b",  # the end of a word in scripts without spaces
        f"(?<!{_SELECTOR}){_SELECTOR}",  # one selector picks a form of the character before it; a run hides data
        "\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f",  # the flag of a region, such as Scotland
    )
)
_IN_PROSE = re.compile(f"(?P<kept>{_PART_OF_PROSE})|[^\t\n -~]")


def emit(text: str) -> None:
    """Write prose to stdout at once. Names in it should have gone through `one_line`."""
    encoding = sys.stdout.encoding or "utf-8"
    text = _IN_PROSE.sub(lambda match: match["kept"] or _visible(match[0]), text.replace("\r\n", "\n"))
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def report(message: str) -> None:
    """One line on stderr."""
    print(one_line(message), file=sys.stderr)


def one_line(text: str) -> str:
    """A name or a message, with nothing hidden in it."""
    text = re.sub(r"\s*[^\S ]\s*", " ", text).strip()
    return re.sub("[^ -~]", lambda match: _visible(match[0]), text)


def _visible(character: str) -> str:
    if unicodedata.category(character) not in _HIDDEN_CATEGORIES and not _BLANK.match(character):
        return character
    code = ord(character)
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
