"""Ctrl-C or a failure, at a chosen moment of a call."""

import contextlib
import errno
import signal
import sys
from dataclasses import dataclass

import torch

OURS = ("diffusers_omni_quant",)
ADAPTERS = (*OURS, "peft", "loaders")


@dataclass
class Fault:
    """Happens when the functions in some folders have been called `after` times."""

    kind: str
    after: int
    happened: bool = False

    @contextlib.contextmanager
    def injected(self, folders=OURS):
        # Memory runs out where weights are computed, and the disk where they are written.
        folders = {"interrupt": folders, "memory": ("formats",), "disk": ("safetensors", "gguf")}[self.kind]
        marks, calls = [f"/{folder}/" for folder in folders], iter(range(self.after))

        def on_call(frame, event, argument):
            file, is_generator = frame.f_code.co_filename.replace("\\", "/"), frame.f_code.co_flags & 0x20
            # An exception from a generator that is being collected would be dropped.
            if is_generator or not any(mark in file for mark in marks) or next(calls, None) is not None:
                return
            sys.settrace(None)
            self.happened = True
            if self.kind == "interrupt":
                return signal.raise_signal(signal.SIGINT)
            raise torch.OutOfMemoryError() if self.kind == "memory" else OSError(errno.ENOSPC, "No space left")

        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(on_call)
        try:
            yield
        except (KeyboardInterrupt, Exception):
            if not self.happened:
                raise
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGINT, handler)
