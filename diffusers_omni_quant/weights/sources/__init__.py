"""Finds the checkpoint file that a reference means, on disk or on the Hugging Face Hub.

| Reference                                              | Meaning                                  |
|--------------------------------------------------------|------------------------------------------|
| `~/models/flux-Q4_K_M.gguf`, `owner/repo/sub/x.gguf`   | that file                                |
| `~/models`, `owner/repo`, `owner/repo/sub`             | the only model there                     |
| `~/models:Q4_K_M`, `owner/repo:q4_k_m`                 | the only model there of that type        |
| `https://huggingface.co/owner/repo/blob/main/x.gguf`   | that file, at that revision              |
"""

from .file import File
from .resolving import locate, projector_beside
from .saved import SavedWeights, WeightNames, find_weights, store_at
from .stores import HubOptions

__all__ = [
    "File",
    "HubOptions",
    "SavedWeights",
    "WeightNames",
    "find_weights",
    "locate",
    "projector_beside",
    "store_at",
]
