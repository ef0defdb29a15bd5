"""A file's bytes as text: Unicode, the encoding that the user names, or plausible Windows-1252."""

import codecs
import re
from pathlib import Path

from cbmlib.errors import CbmlibError

WESTERN = "cp1252"
NOT_UTF8 = "The file was read as Windows-1252. If its names look garbled, give --encoding."
GARBLED_SHARE = 0.2  # of the different words that are not ASCII

_SMALL, _CAPITAL = "ß-öø-ÿœšž", "À-ÖØ-ÞŒŠŽŸ"
_ACCENTED = f"[{_SMALL}{_CAPITAL}]"
_LETTER = f"[a-zA-Z{_SMALL}{_CAPITAL}]"
_WORDS = "àáåèéíóøÀÁÅÈÉØ"  # each is a word by itself
_SIGN = r"[\u201a\u0192\u2020\u2021\u02c6\u2030\u2039\u02dc\u203a•¢£¤¥¦§¨©¬¯±²³¶\xb8¹¼½¾÷]"
# What other scripts turn into, and the languages of western Europe hardly ever write.
_GARBLED = re.compile(
    "|".join(
        [
            r"[\x80-\x9f]",  # bytes to which Windows-1252 gives no meaning
            r"(?P<first>[^\0-\x7f])(?!(?P=first))[^\0-\x7f]{3}",
            rf"(?P<sign>{_SIGN})(?!(?P=sign)){_SIGN}",
            rf"(?<!{_LETTER})(?![{_WORDS}]\b){_ACCENTED}+(?!{_LETTER})",  # a word of accents alone
            rf"[a-z{_SMALL}][{_CAPITAL}]",
            rf"{_ACCENTED}{_SIGN}|{_SIGN}{_LETTER}|{_LETTER}[¡¿º]{_LETTER}",
            # The accents of Czech, Turkish and their neighbours turn into other accents.
            r"(?i:[ýþðšž]|ì\w|õ[^e]|ã[bcdglmnrt]|\bè\w{4}|ø.*[íá]|[íá].*ø)",
        ]
    )
)


def decoded(content: bytes, path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """Return the text, and a note if it was taken for Windows-1252.

    A file in UTF-8, or with a byte-order mark, is read as such whatever `encoding` says. So one
    encoding serves several files, of which only some need it.
    """
    from bs4 import UnicodeDammit  # slow to import

    codec = WESTERN if encoding is None else _codec(encoding)
    # UTF-16 without a mark, and the escapes of ISO 2022, would pass for UTF-8.
    mimics_utf8 = b"\0" in content or (b"\x1b" in content and content.isascii())
    order = [codec, "utf-8"] if encoding is not None and mimics_utf8 else ["utf-8", codec]
    # Latin-1 takes any bytes, so the library never guesses.
    result = UnicodeDammit(content, user_encodings=[*order, "latin-1"])
    text = result.unicode_markup or ""
    if result.original_encoding == "latin-1" and codec != WESTERN:
        raise CbmlibError(f"{path} is neither UTF-8 nor {encoding}. Change --encoding.")
    if encoding is not None or result.original_encoding not in (WESTERN, "latin-1"):
        return text, []
    if "\0" not in text:  # a binary file has a message of its own
        _require_western(text, path)
    return text, [NOT_UTF8]


def _codec(encoding: str) -> str:
    try:
        "text".encode(encoding)
    except (LookupError, TypeError, UnicodeError) as error:
        raise CbmlibError(
            f"Unknown encoding {encoding!r}. Give --encoding one of Python's, such as cp1251."
        ) from error
    return codecs.lookup(encoding).name


def _require_western(text: str, path: Path) -> None:
    words = re.findall(r"""[^\s,;"]+""", text[: 2**24], re.ASCII)
    accented = [word for word in dict.fromkeys(words) if not word.isascii()]
    garbled = [word for word in accented if _GARBLED.search(word)]
    if len(garbled) > GARBLED_SHARE * len(accented):
        raise CbmlibError(
            f"{path} is not UTF-8, and as Windows-1252 it has words such as {garbled[0][:30]!r}. "
            "Name its encoding with --encoding, such as cp1250, cp1251, cp1252, gbk or shift_jis."
        )
