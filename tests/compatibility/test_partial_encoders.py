"""Encoders that are more than packed linear layers: a packed token table tied to the head, and parts left out."""

import copy
import functools
import pickle

import pytest
import torch
import transformers

from diffusers_omni_quant import GGUFConfig
from diffusers_omni_quant.hosts.building import requesting
from diffusers_omni_quant.layers import MissingPartError, QuantizedEmbedding
from tests.support.gguf_files import random_blocks, write_gguf
from tests.support.models import inputs, relative_error

from .subjects import EXACT, MODES, offload, twin_of

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


@pytest.fixture(scope="module")
def tied_file(loud_checkpoint, tmp_path_factory):
    model_class, folder = loud_checkpoint("qwen3")
    tensors = {}
    for seed, (key, value) in enumerate(model_class.from_pretrained(folder).named_parameters()):
        name = functools.reduce(lambda text, pair: text.replace(*pair), NAMES.items(), key)
        is_matrix = value.ndim == 2
        tensors[name] = (random_blocks("Q4_K", *value.shape, seed), "Q4_K") if is_matrix else value.detach().float()
    return write_gguf(tmp_path_factory.mktemp("tied") / "qwen3.gguf", tensors, architecture="qwen3")


@pytest.fixture
def tied(loud_checkpoint, tied_file, device):
    model_class, folder = loud_checkpoint("qwen3")
    config = GGUFConfig(tied_file, compute="exact")
    model = model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    assert isinstance(model.model.embed_tokens, QuantizedEmbedding)
    return model.to(device)


@pytest.fixture
def tied_twin(loud_checkpoint, tied):
    return twin_of(tied, loud_checkpoint("qwen3")[1])


@pytest.fixture
def trimmed(loud_checkpoint, device):
    """As Z-Image's pipeline loads it: without the last layer, the final norm and the head."""
    model_class, folder = loud_checkpoint("qwen3")
    with requesting(pipeline="ZImagePipeline"):
        config = GGUFConfig(quant_type="Q8_0", trim=True)
        return model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=config).to(device)


@torch.no_grad()
def logits(model, device):
    return model(inputs("qwen3", device)["input_ids"]).logits


@torch.no_grad()
def state_read(model, device):
    states = model(**inputs("qwen3", device)).hidden_states
    with pytest.raises(MissingPartError, match="trim=True"):
        states[-1].sum()
    return states[-2]


def is_tied(model):
    return model.lm_head.qweight is model.model.embed_tokens.qweight


def test_a_tied_table_is_saved_once_and_stays_tied(tied, tied_twin, device, tmp_path):
    tied.save_pretrained(tmp_path)
    assert b"lm_head.qweight" not in (tmp_path / "model.safetensors").read_bytes()
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    for model in (tied, reloaded, copy.deepcopy(tied), pickle.loads(pickle.dumps(tied))):
        assert is_tied(model)
        assert relative_error(logits(model, device), logits(tied_twin, device)) < EXACT


def test_a_tied_table_dequantizes_to_one_weight(tied, tied_twin, device, tmp_path):
    tied.dequantize().save_pretrained(tmp_path)
    for model in (tied, type(tied).from_pretrained(tmp_path).to(device)):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert relative_error(logits(model, device), logits(tied_twin, device)) < EXACT


@pytest.mark.parametrize("mode", [mode for mode in MODES if "disk" not in mode.values[0]])
def test_a_tied_table_under_offload(tied, tied_twin, device, tmp_path, mode):
    offload(tied, mode, device, tmp_path)
    for _ in range(2):
        assert relative_error(logits(tied, device), logits(tied_twin, device)) < EXACT


def test_a_trimmed_encoder_is_saved_copied_and_dequantized(trimmed, device, tmp_path):
    trimmed.save_pretrained(tmp_path)
    copies = type(trimmed).from_pretrained(tmp_path).to(device), pickle.loads(pickle.dumps(trimmed))
    expected = state_read(trimmed, device)
    assert all(torch.equal(state_read(model, device), expected) for model in copies)
    assert relative_error(state_read(trimmed.dequantize(), device), expected) < EXACT
    with pytest.raises(ValueError, match="without some of its parts"):
        trimmed.save_pretrained(tmp_path)


@pytest.mark.parametrize("mode", MODES)
def test_a_trimmed_encoder_under_offload(trimmed, device, tmp_path, mode):
    expected = state_read(trimmed, device)
    offload(trimmed, mode, device, tmp_path)
    for _ in range(2):
        assert relative_error(state_read(trimmed, device), expected) < EXACT
