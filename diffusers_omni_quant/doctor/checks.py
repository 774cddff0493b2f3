"""Runs the workloads, and meanwhile compares each call of any kernel with its reference."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from diffusers.utils import logging
from torch.utils._pytree import tree_leaves

from ..kernels.runtime import OPERATIONS, Operation, triton_obstacle
from .machine import anonymous
from .workloads import Workload, format_workloads, model_workloads

RIGHT, WRONG, FAILED, UNUSED = "right", "wrong", "failed", "unused"

# Sums run in another order, and a near-tie may round the other way. A fault gives errors of the order of 1.
_MOST_ERROR = 0.04  # Of the whole output's norm.
_MOST_DEVIATION = 0.2  # Of its largest value, in any one place.
_MOST_THREADS = 8


class Call(NamedTuple):
    kind: str
    """The block type, for an operation that has a kernel for each."""
    status: str
    error: float = 0.0
    cause: str = ""


def _difference(actual: torch.Tensor | None, expected: torch.Tensor | None) -> tuple[float, float]:
    """Relative to `expected`: as a whole, and in the worst place."""
    if actual is None or expected is None:
        return (0.0, 0.0) if actual is expected else (math.inf, math.inf)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf, math.inf
    if not expected.numel():
        return 0.0, 0.0
    expected = expected.to(torch.float32, copy=True)
    peak = expected.abs().max().clamp(min=1e-30)  # Dividing by it also keeps the squares within range.
    deviations = actual.to(torch.float32, copy=True).sub_(expected).div_(peak)
    error = deviations.norm() / expected.div_(peak).norm().clamp(min=1)
    return error.nan_to_num(math.inf, math.inf).item(), deviations.abs_().max().nan_to_num(math.inf, math.inf).item()


def _run_both(operation: Operation[..., Any], calls: list[Call], *args: Any, **kwargs: Any) -> Any:
    actual, kind = Operation.run(operation, *args, **kwargs), args[1] if operation.by_type else ""
    if obstacle := operation.obstacle(args[0].device, kind):
        calls.append(Call(kind, FAILED, cause=anonymous(obstacle)))
        return actual
    with torch.no_grad():
        expected = operation.reference(*args, **kwargs)
        pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
        error, deviation = map(max, zip(*(_difference(*pair) for pair in pairs), strict=True))
    is_right = error <= _MOST_ERROR and deviation <= _MOST_DEVIATION
    calls.append(Call(kind, RIGHT if is_right else WRONG, error))
    return actual if is_right else expected  # Or the kernels after it would be blamed too.


@contextlib.contextmanager
def _watching() -> Iterator[dict[str, list[Call]]]:
    calls: dict[str, list[Call]] = defaultdict(list)
    try:
        for name, operation in OPERATIONS.items():
            vars(operation)["run"] = functools.partial(_run_both, operation, calls[name])
        yield calls
    finally:
        for operation in OPERATIONS.values():
            vars(operation).pop("run", None)


def _summary(name: str, calls: list[Call], obstacle: str | None) -> dict[str, Any]:
    statuses = {call.status for call in calls}
    status = next((each for each in (WRONG, FAILED, RIGHT) if each in statuses), UNUSED)
    worst = [call for call in calls if call.status == status]
    error = max((call.error for call in worst), default=math.inf)
    return {
        "name": name,
        "status": status,
        "calls": len(calls),
        "error": error if status != FAILED and math.isfinite(error) else None,
        "types": [] if status == RIGHT else sorted({call.kind for call in worst} - {""}),
        "cause": (worst[0].cause or None) if worst else obstacle or "nothing calls it on this GPU",
    }


def check_kernels(device: torch.device) -> tuple[list[dict[str, Any]], list[str]]:
    """A summary for each operation, and the errors of the workloads that did not finish."""
    if obstacle := triton_obstacle(device):
        return [_summary(name, [], obstacle) for name in sorted(OPERATIONS)], []
    formats, models, errors = format_workloads(device), model_workloads(device), []

    def attempt(name: str, workload: Workload) -> None:
        try:
            workload()
        except Exception as error:  # The others may show its cause.
            errors.append(anonymous(f"{name}: {type(error).__name__}: {str(error).strip()[:300]}"))
        bar.update()

    # Compiling takes nearly all the time. The models stay on one thread, since Triton's tuner serves one at a time.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    with logging.tqdm(desc="Checking kernels", total=len(formats) + len(models)) as bar, _watching() as calls:
        try:
            futures = [pool.submit(attempt, *each) for each in formats.items()]
            for each in models.items():
                attempt(*each)
            for future in futures:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return [_summary(name, calls[name], None) for name in sorted(OPERATIONS)], sorted(errors)
