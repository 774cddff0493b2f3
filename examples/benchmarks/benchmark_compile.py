"""Times a quantized model against its compiled copy, on a CUDA GPU, with random weights.

    python examples/benchmarks/benchmark_compile.py dev-quarter fp8+lora blocks dynamic whole --work /tmp/benchmark

The two take turns, because the card's clock drifts by more than they differ. Steps are timed queued, as a pipeline
runs them, and one by one on an idle GPU, as benchmark.py does.
"""

import argparse
import copy
import statistics
from pathlib import Path
from typing import Any

import benchmark
import random_models
import torch

WAYS = {
    "blocks": lambda model: model.compile_repeated_blocks(fullgraph=True),
    "dynamic": lambda model: model.compile_repeated_blocks(fullgraph=True, dynamic=True),
    "whole": lambda model: model.compile(fullgraph=True),
}
STEPS_A_TURN = 4


def queued(model: Any, call: dict[str, Any]) -> float:
    return benchmark.seconds(model, call, STEPS_A_TURN)


def one_by_one(model: Any, call: dict[str, Any]) -> float:
    return statistics.median(benchmark.seconds(model, call) for _ in range(STEPS_A_TURN))


def take_turns(models: tuple[Any, Any], call: dict[str, Any], timer: Any, rounds: int) -> str:
    """Each model's step, and the second's speed over the first with its standard error."""
    times: tuple[list[float], list[float]] = [], []
    for index in range(rounds):
        for turn in (1, 0) if index % 2 else (0, 1):
            times[turn].append(timer(models[turn], call))
    speeds = [first / second for first, second in zip(*times, strict=True)]
    steps = " and ".join(f"{statistics.mean(each) * 1e3:.1f}" for each in times)
    return f"{steps} ms, {statistics.mean(speeds):.3f} ± {statistics.stdev(speeds) / rounds**0.5:.3f}"


@torch.no_grad()
def compare(name: str, variant: str, ways: list[str], work: Path, rounds: int) -> None:
    kind, *flags = variant.split("+")
    files = benchmark.write_files(name, kind, flags, work)
    eager = benchmark.load(type(random_models.empty(name)), *files, kind, flags)
    if "lora" in flags:
        benchmark.add_lora(eager)
    call = benchmark.inputs(eager, *benchmark.SHAPES[0])
    eager(**call)
    for way in ways:
        torch.compiler.reset()
        models = eager, copy.deepcopy(eager)
        WAYS[way](models[1])
        first = benchmark.seconds(models[1], call)
        for model in models:  # The card has cooled while compiling.
            queued(model, call)
        cells = [f"{timer.__name__} {take_turns(models, call, timer, rounds)}" for timer in (queued, one_by_one)]
        print(f"| {name} | {variant} | {way} | {' | '.join(cells)} | first {first:.0f} s |", flush=True)
        benchmark.print_paths(models[1])
        del models, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=[name for name in random_models.MODELS if name != "mistral"])
    parser.add_argument("variant", type=benchmark.known_variant, help="as for benchmark.py")
    parser.add_argument("ways", nargs="+", choices=WAYS)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the generated checkpoints")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("a standard error needs at least 2 rounds")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    compare(arguments.model, arguments.variant, arguments.ways, arguments.work, arguments.rounds)


if __name__ == "__main__":
    main()
