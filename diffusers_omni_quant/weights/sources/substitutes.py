"""Quantized files that others have published for a repository's components. They spare most of its download."""

_QWEN3_4B, _UMT5 = "unsloth/Qwen3-4B-GGUF:Q4_K_M", "city96/umt5-xxl-encoder-gguf:Q8_0"

PUBLISHED_FILES = {
    "black-forest-labs/flux.2-dev": {
        "transformer": "unsloth/FLUX.2-dev-GGUF:Q4_K_M",
        "text_encoder": "unsloth/Mistral-Small-3.2-24B-Instruct-2506-GGUF:Q4_K_M",
    },
    "black-forest-labs/flux.2-klein-9b": {
        "transformer": "unsloth/FLUX.2-klein-9B-GGUF:Q4_K_M",
        "text_encoder": "unsloth/Qwen3-8B-GGUF:Q4_K_M",
    },
    "black-forest-labs/flux.2-klein-4b": {
        "transformer": "unsloth/FLUX.2-klein-4B-GGUF:Q4_K_M",
        "text_encoder": _QWEN3_4B,
    },
    "black-forest-labs/flux.1-dev": {
        "transformer": "city96/FLUX.1-dev-gguf:Q8_0",
        "text_encoder_2": "city96/t5-v1_1-xxl-encoder-gguf:Q6_K",
    },
    "qwen/qwen-image-edit-2511": {
        "transformer": "unsloth/Qwen-Image-Edit-2511-GGUF:Q4_K_M",
        "text_encoder": "unsloth/Qwen2.5-VL-7B-Instruct-GGUF:Q4_K_M",
    },
    "tongyi-mai/z-image-turbo": {"transformer": "leejet/Z-Image-Turbo-GGUF:Q4_K", "text_encoder": _QWEN3_4B},
    "wan-ai/wan2.1-t2v-14b-diffusers": {"transformer": "city96/Wan2.1-T2V-14B-gguf:Q8_0", "text_encoder": _UMT5},
    "wan-ai/wan2.2-t2v-a14b-diffusers": {
        "transformer": "QuantStack/Wan2.2-T2V-A14B-GGUF/HighNoise:Q4_K_M",
        "transformer_2": "QuantStack/Wan2.2-T2V-A14B-GGUF/LowNoise:Q4_K_M",
        "text_encoder": _UMT5,
    },
}
"""By the repository's name in lower case, and then by subfolder."""
