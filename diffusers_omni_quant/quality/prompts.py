"""Read a text file with a prompt on each line, however an editor saved it."""

from __future__ import annotations

import codecs
import logging
import re
import unicodedata
from pathlib import Path

from ..errors import InputError

logger = logging.getLogger(__name__)

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# Read by lines, these would pass their headers and punctuation off as prompts.
STRUCTURED_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".rtf", ".docx", ".xlsx"}
PADDING = "\ufeff\u200b\x1a"  # Marks left by joining files, by web pages and by DOS.


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for name, marks in BYTE_ORDER_MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # Western text has an accent here and there. Longer stretches mean another alphabet, and which one is a guess.
        if encoding == "utf-8" and not re.search(rb"[\x80-\xff]{3}|[\0\x81\x8d\x8f\x90\x9d]", data):
            logger.warning("%s is not UTF-8 (line %d); reading it as Windows-1252.", path, line)
            return data.decode("cp1252")
        raise InputError(f"{path}, line {line}: not {encoding.upper()} text. Save the file as UTF-8.") from None


def read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() in STRUCTURED_SUFFIXES:
        raise InputError(f"{path}: a prompts file is plain text with one prompt on each line, not {path.suffix}.")
    text = _decode(path.read_bytes(), path)
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8 text.")
    # Decomposed accents and no-break spaces look the same as the usual ones, but become other tokens.
    text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    lines = (line.strip().strip(PADDING).strip() for line in text.splitlines())
    if not (prompts := [line for line in lines if line]):
        raise InputError(f"{path} holds no prompts; write one on each line.")
    return prompts
