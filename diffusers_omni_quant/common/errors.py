"""The error for a mistake in what the user gave, as opposed to a fault of this package or of a library."""

from __future__ import annotations

import re

# Control characters, and those that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with anything that a terminal would obey spelt out as an escape. Line feeds stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class InputError(ValueError):
    """A wrong setting, or a wrong or damaged file. The message may quote either."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))
