"""The `omni-quant` command. Each subcommand is a module with `add_arguments` and `run`."""

from .app import main

__all__ = ["main"]
