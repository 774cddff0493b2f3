"""Read a text file with a prompt on each line, however an editor saved it."""

from __future__ import annotations

import json
import unicodedata
from pathlib import Path

from ..common.errors import InputError

# Read by lines, these would pass their headers and punctuation off as prompts.
STRUCTURED_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".rtf", ".docx", ".xlsx"}
PADDING = "\ufeff\u200b\x1a"  # Marks left by joining files, by web pages and by DOS.


def read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() in STRUCTURED_SUFFIXES:
        raise InputError(f"{path}: a prompts file is plain text with one prompt on each line, not {path.suffix}.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # Any of Unicode's encodings, with a byte-order mark or none.
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text, from line {line} on. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    # Decomposed accents and no-break spaces look the same as the usual ones, but become other tokens.
    text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    lines = (line.strip().strip(PADDING).strip() for line in text.splitlines())
    if not (prompts := [line for line in lines if line]):
        raise InputError(f"{path} holds no prompts; write one on each line.")
    return prompts
