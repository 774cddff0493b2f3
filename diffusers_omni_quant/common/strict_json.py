"""JSON from users and files, without the forms whose meaning depends on the parser."""

from __future__ import annotations

import json
from typing import Any

from .errors import InputError

MAX_DEPTH = 32
BYTE_ORDER_MARK = "\ufeff"
COMMENT_MARKS = ("//", "/*", "#")


def parse_json(text: str | bytes, source: str) -> Any:
    """`source` names the text in errors."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise InputError(f"The key {key!r} is given twice in {source}.")
            result[key] = value
        return result

    too_deep = InputError(f"The JSON in {source} is nested more than {MAX_DEPTH} deep.")
    try:
        parsed = json.loads(
            text.removeprefix(BYTE_ORDER_MARK) if isinstance(text, str) else text, object_pairs_hook=unique
        )
    except InputError:
        raise
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and error.doc.startswith(COMMENT_MARKS, error.pos):
            raise InputError(
                f"There is a comment on line {error.lineno} of {source}, and JSON allows none. Remove it."
            ) from error
        raise InputError(f"The text of {source} is not valid JSON: {error}.") from error
    level = [parsed]
    for _ in range(MAX_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [item for items in containers for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return parsed
