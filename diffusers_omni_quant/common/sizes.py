"""Numbers of bytes as people read and write them."""

from __future__ import annotations

from accelerate.utils import convert_file_size_to_int

from .errors import InputError


def size_text(size: float) -> str:
    unit = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**unit:.{1 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def parse_size(given: int | str) -> int:
    try:
        return convert_file_size_to_int(int(given) if isinstance(given, float) else given)
    except (ValueError, AttributeError, OverflowError):
        raise InputError(
            f"{given!r} is not a size. Give a number of bytes, or text such as '8GiB' or '500MB'."
        ) from None
