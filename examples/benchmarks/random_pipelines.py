"""Pipeline folders around the checkpoints of `random_models`, for the benchmarks."""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import random_models
import tokenizers
import transformers

from diffusers_omni_quant import miniature

_SPECIAL = ("</s>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")


def _tokenizer() -> Any:
    """One token for each ASCII character."""
    vocabulary = {token: index for index, token in enumerate((*_SPECIAL, *map(chr, range(128))))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.add_special_tokens(list(_SPECIAL))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


def _entry(part: Any) -> list[str]:
    return [type(part).__module__.partition(".")[0], type(part).__name__]


def _write(folder: Path, index: dict[str, Any], large: dict[str, str], **small: Any) -> Path:
    for name, part in small.items():
        part.save_pretrained(folder / name)
        index[name] = _entry(part)
    for name, model in large.items():
        (folder / name).symlink_to(random_models.checkpoint(model, folder.parent / model).resolve())
        index[name] = _entry(random_models.empty(model))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def flux2_dev(work: Path, transformer: str = "dev", text_encoder: str = "mistral") -> Path:
    if (folder := work / f"{transformer}-{text_encoder}-pipeline").exists():
        return folder
    for name in ("tokenizer", "scheduler"):
        shutil.copytree(miniature.PATH / name, folder / name)
    index = json.loads((miniature.PATH / "model_index.json").read_text())
    return _write(folder, index, {"transformer": transformer, "text_encoder": text_encoder}, vae=random_models.vae())


def qwen_image_edit(work: Path) -> Path:
    if (folder := work / "edit-pipeline").exists():
        return folder
    processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=_tokenizer(),
    )
    return _write(
        folder,
        {"_class_name": "QwenImageEditPipeline"},
        {"transformer": "qwen-image", "text_encoder": "qwen-vl"},
        vae=diffusers.AutoencoderKLQwenImage(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=_tokenizer(),
        processor=processor,
    )


def wan(work: Path) -> Path:
    """Wan 2.2 with its two 14B experts. Each takes half of the steps."""
    if (folder := work / "wan-pipeline").exists():
        return folder
    return _write(
        folder,
        {"_class_name": "WanPipeline", "boundary_ratio": 0.6},
        {"transformer": "wan-14b", "transformer_2": "wan-14b", "text_encoder": "umt5"},
        vae=diffusers.AutoencoderKLWan(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=_tokenizer(),
    )
