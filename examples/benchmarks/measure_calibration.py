"""Measures what calibration gains over plain rounding, on a CPU, on prompts and seeds that it never saw.

usage: python examples/benchmarks/measure_calibration.py {encoders,ddpm,miniature} [--chart FILE]
"""

import argparse
import copy
import itertools
import random
import tempfile
from pathlib import Path

import diffusers
import measure_error
import measure_pictures
import shapes
import torch
import transformers

from diffusers_omni_quant import calibrate, export_gguf, ggml, miniature, pipeline_config
from diffusers_omni_quant.calibration import rounding
from diffusers_omni_quant.calibration.calls import Calls
from diffusers_omni_quant.calibration.model import Calibration
from diffusers_omni_quant.calibration.moments import Workspace, moments_of
from diffusers_omni_quant.hosts.diffusers.models import blueprint_of

WORKSPACE = Workspace(torch.device("cpu"), 2**31)
RECIPES = ("Q3_K", "Q3_K_M", "Q4_K", "Q4_K_M", "Q5_K_M")
IN_MEMORY = 15_424  # The bytes that the miniature takes in memory beyond its file. A size bounds both.
PHRASES = (
    "photo of|pencil drawing of|render of|advert showing|mural of|close-up of|film still of|linocut of",
    "a night nurse|two cyclists|a green tram|a stone bridge|a heron|a plate of dumplings|a welder|nine balloons",
    "in thick snow|on a rooftop|beside a canal|inside a greenhouse|under a full moon|at a fairground|among dunes",
    "soft focus|vivid colours|expired film|intricate|seen from below|long shadows|in the style of a tapestry",
)


def row(*cells):
    print("|", " | ".join(f"{cell:.4f}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True)


def relative_error(actual, expected):
    """The mean over the pictures."""
    return float(((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).mean())


def decoded(weight, kind, moments, method):
    """K-quants need rows of 256 columns. SmolLM2's 576 are padded with zeros, whose inputs are zero too."""
    spare, columns = -weight.shape[1] % ggml.FORMATS[kind].block_size, weight.shape[1]
    weight, moments = torch.nn.functional.pad(weight, (0, spare)), copy.copy(moments)
    moments.total = torch.nn.functional.pad(moments.total, (0, spare, 0, spare))
    if method == "diagonal":
        moments.total = moments.total.diagonal().diag()
    packed = ggml.encode(weight, kind) if method == "plain" else rounding.calibrated(weight, kind, moments)[0]
    return ggml.decode(packed, kind, torch.float32)[:, :columns]


def encoders():
    row("Encoder", "Type", "Plain", "Diagonal alone", "Calibrated")
    combinations = list(itertools.product(*(phrases.split("|") for phrases in PHRASES)))
    prompts = ["{} {} {}, {}".format(*parts) for parts in random.Random(0).sample(combinations, 192)]
    with tempfile.TemporaryDirectory() as folder:
        for name, kind, place in (
            (measure_error.FLAN, transformers.T5EncoderModel, measure_error.FLAN),
            (
                measure_error.SMOL,
                transformers.Mistral3ForConditionalGeneration,
                measure_error.save_smol_as_mistral3(folder),
            ),
        ):
            tokenizer, model = (
                transformers.AutoTokenizer.from_pretrained(name),
                kind.from_pretrained(place, dtype=torch.float32),
            )
            stack = model.encoder if name == measure_error.FLAN else model.model.language_model
            expected, calls = measure_error.hidden_states(model, tokenizer), Calls(stack, 0, len(prompts))
            tokens = sorted(tokenizer(prompts).input_ids, key=len)
            with calls.recording():
                for _, batch in itertools.groupby(tokens, len):
                    stack(input_ids=torch.tensor(list(batch)), use_cache=False)
            layers = {key: layer for key, layer in stack.named_modules() if isinstance(layer, torch.nn.Linear)}
            weights = {key: layer.weight.data for key, layer in layers.items()}
            moments = dict(moments_of(calls, {key: layer.in_features for key, layer in layers.items()}, WORKSPACE))
            for ggml_type in ("Q4_K", "Q3_K"):
                errors = []
                for method in ("plain", "diagonal", "calibrated"):
                    for key, layer in layers.items():
                        layer.weight.data = decoded(weights[key], ggml_type, moments[key], method)
                    errors.append(measure_error.token_error(measure_error.hidden_states(model, tokenizer), expected))
                row(name.partition("/")[2], ggml_type, *errors)


def ddpm():
    row("ddpm-cifar10-32's pictures", "Plain", "Calibrated")
    unet = diffusers.UNet2DModel.from_pretrained(measure_pictures.MODEL)
    with (calls := Calls(unet, 0)).recording():
        measure_pictures.pictures(unet, seed=1, count=16)
    expected = measure_pictures.pictures(unet, seed=2, count=16)
    for ggml_type in ("Q4_K", "Q3_K"):
        packed, errors = Calibration(blueprint_of(unet), ggml_type, None).run(calls, unet.get_parameter, WORKSPACE), []
        for is_calibrated in (False, True):
            model = copy.deepcopy(unet)
            for name, stored in packed.items():
                weight = model.get_submodule(name).weight
                data = stored.read() if is_calibrated else ggml.encode(weight, stored.format)
                weight.data = ggml.decode(data, stored.format, torch.float32)
            errors.append(relative_error(measure_pictures.pictures(model, seed=2, count=16), expected))
        row(ggml_type, *errors)


def the_miniature():
    """Gives each method's file sizes and errors."""
    captions = random.Random(0).sample(shapes.captions()[: len(shapes.SCENES)], 44)
    seen, unseen = captions[:12], captions[12:]

    def load(**options):
        return diffusers.DiffusionPipeline.from_pretrained(miniature.PATH, dtype=torch.bfloat16, **options)

    def latents(pipe):
        noise, pipe = torch.Generator().manual_seed(1000), pipe.to(torch.float32)
        return pipe(prompt_embeds=embeddings, generator=noise, output_type="latent", **miniature.SETTINGS).images

    def point(pipe):
        with tempfile.TemporaryDirectory() as folder:
            return export_gguf(pipe, Path(folder, "model.gguf")).stat().st_size, relative_error(latents(pipe), expected)

    dense = load().to(torch.float32)
    embeddings = torch.cat([dense.encode_prompt(prompt)[0] for prompt in unseen])
    expected, points = latents(dense), {"Plain": [], "Calibrated": [], "Planned": []}
    row("The miniature's latents", "File, in bytes", *points, "Its file")
    for recipe in RECIPES:
        points["Plain"].append(point(load(quantization_config=pipeline_config({"transformer": recipe}))))
        points["Calibrated"].append(point(calibrate(miniature.PATH, seen, quant_type=recipe, **miniature.SETTINGS)))
        size = points["Plain"][-1][0]
        points["Planned"].append(point(calibrate(miniature.PATH, seen, size=size + IN_MEMORY, **miniature.SETTINGS)))
        row(recipe, str(size), *(each[-1][1] for each in points.values()), str(points["Planned"][-1][0]))
    return points


def plot(points, path):
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    for (label, pairs), colour in zip(points.items(), ("#8a8a8a", "#3b78b5", "#d9662b"), strict=True):
        sizes, errors = zip(*sorted(pairs), strict=True)
        axes.plot([size / 2**20 for size in sizes], errors, "o-", color=colour, label=label)
    for recipe, (size, error) in zip(RECIPES, points["Plain"], strict=True):
        axes.annotate(recipe, (size / 2**20, error), (4, 4), textcoords="offset points", fontsize=8, color="#595959")
    axes.set(yscale="log", xlabel="The miniature's GGUF file, in MiB", ylabel="Error of the latents")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=1))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


@torch.no_grad()
def main():
    subjects = {"encoders": encoders, "ddpm": ddpm, "miniature": the_miniature}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=subjects)
    parser.add_argument("--chart", help="where to draw the miniature's figures; needs matplotlib")
    options = parser.parse_args()
    points = subjects[options.subject]()
    if points and options.chart:
        plot(points, options.chart)


if __name__ == "__main__":
    main()
