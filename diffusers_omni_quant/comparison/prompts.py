"""Read a text file with a prompt on each line, however an editor saved it."""

from __future__ import annotations

import logging
import math
import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from ..common.errors import InputError, printable

logger = logging.getLogger(__name__)

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Read by lines, these would pass their headers and punctuation off as prompts.
STRUCTURED_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".rtf", ".docx", ".xlsx"}
PADDING = "\ufeff\u200b\x1a"  # Marks left by joining files, by web pages and by DOS.


def _decode(data: bytes, path: Path) -> str:
    # Prompts are short and full of symbols, so how tidy a reading looks says little. Unicode seldom decodes by chance.
    readings = from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    # Western text has an accent here and there. Longer stretches are another alphabet, misread.
    if match is None or (match.encoding == "cp1252" and re.search(r"[^\0-\x7f]{3}", str(match))):
        raise InputError(f"{path} is not UTF-8, UTF-16, UTF-32 or Windows-1252 text. Save the file as UTF-8.")
    if match.encoding == "cp1252":
        logger.warning("%s is not UTF-8; reading it as Windows-1252.", printable(str(path)))
    return str(match)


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
