"""diffusers and transformers refuse a file or an argument with a plain ValueError."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from ..common.errors import InputError

_MODELS = ("diffusers.models.", "diffusers.hooks.")  # They run our layers, so their errors may be ours.


@contextlib.contextmanager
def refusals_as_mistakes(in_call: bool = False) -> Iterator[None]:
    """One that this package raises stays a fault. In a call, so does any but the pipeline's and its helpers'."""
    try:
        yield
    except ValueError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        module = frames[-1].f_globals["__name__"]
        is_check = module.startswith("diffusers.") and not module.startswith(_MODELS)
        is_check |= any(frame.f_code.co_name == "check_inputs" for frame in frames)
        if module.startswith("diffusers_omni_quant.") or (in_call and not is_check):
            raise
        raise InputError(str(error)) from error
