"""The paths that references stand for, once downloaded."""

from diffusers_omni_quant.weights.sources import HubOptions, locate, projector_beside

DEFAULTS = HubOptions()


def _downloaded(files):
    paths = [file.download() for file in files or ()]
    return paths[0] if paths else None


def resolve(reference, suffix, options=DEFAULTS, mmproj=False):
    return _downloaded(locate(reference, suffix, options, mmproj=mmproj))


def find_mmproj(reference, options=DEFAULTS):
    return _downloaded(projector_beside(locate(reference, ".gguf", options)[0]))
