"""Train the miniature `Flux2Pipeline` that `omni-quant demo` and the quality tests use.

    python examples/benchmarks/train_miniature.py my-miniature

The text encoder, the VAE and the transformer are trained in turn, and the folder is saved after each. If the folder
already holds a miniature, training goes on from it, so `--stages` can split the work between machines.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import shapes
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2Pipeline, Flux2Transformer2DModel
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import Mistral3Config, Mistral3ForConditionalGeneration, PreTrainedTokenizerFast

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A CPU gets a sixteenth of each batch: enough to try the script, not to match the shipped weights.
BATCH = 512 if DEVICE.type == "cuda" else 32
ENCODER_WIDTH = 32
ENCODER_TAPS = (10, 20, 30)
SHORT_PROMPT, PADDED_PROMPT = 16, 512
# The system message is left out: it would be thirty unknown words before every prompt.
CHAT_TEMPLATE = (
    "<s>{% for message in messages if message.role == 'user' %}"
    "[INST]{% for part in message.content %}{{ part.text }}{% endfor %}[/INST]{% endfor %}"
)


def build_tokenizer() -> PreTrainedTokenizerFast:
    """A plain tokenizer, since FLUX.2's `PixtralProcessor` cannot be imported without torchvision."""
    special = ["<unk>", "<s>", "</s>", "<pad>", "[INST]", "[/INST]", "[IMG]"]
    words = sorted({word for caption in shapes.captions() for word in caption.split()})
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(special + words)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(Regex(r"\ban\b"), "a")])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    )


def build_pipeline() -> Flux2Pipeline:
    """Just under three million parameters, most of them spent on rows of 256, the block size of the K-quants."""
    tokenizer = build_tokenizer()
    thin = {"hidden_size": ENCODER_WIDTH, "intermediate_size": ENCODER_WIDTH, "num_attention_heads": 2, "head_dim": 16}
    encoder_config = Mistral3Config(
        text_config={
            "model_type": "mistral",
            "vocab_size": 32,
            # One layer past the last tap, or hidden state 30 would pass through the final norm.
            "num_hidden_layers": ENCODER_TAPS[-1] + 1,
            "num_key_value_heads": 2,
            "sliding_window": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e9},
            **thin,
        },
        vision_config={"model_type": "pixtral", "num_hidden_layers": 1, "image_size": 16, "patch_size": 2, **thin},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        spatial_merge_size=1,
        tie_word_embeddings=False,
    )
    vae = AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 16, 16),
        decoder_block_out_channels=(16, 24, 24),
        layers_per_block=1,
        latent_channels=8,
        norm_num_groups=2,
        mid_block_add_attention=False,
        sample_size=shapes.SIZE,
    )
    transformer = Flux2Transformer2DModel(
        in_channels=32,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=8,
        joint_attention_dim=ENCODER_WIDTH * len(ENCODER_TAPS),
        timestep_guidance_channels=32,
        mlp_ratio=1.0,
        axes_dims_rope=(4, 12, 12, 4),
        rope_theta=50,
        guidance_embeds=False,
    )
    return Flux2Pipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae,
        text_encoder=Mistral3ForConditionalGeneration(encoder_config),
        tokenizer=tokenizer,
        transformer=transformer,
    )


def fit(
    loss_at: Callable[[int], torch.Tensor], optimizers: Sequence[torch.optim.Optimizer], steps: int, deadline: float
) -> None:
    """Run `steps` steps, or fewer if the deadline is nearer; the learning rate reaches zero either way."""
    groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    parameters = [parameter for group, _ in groups for parameter in group["params"]]
    start = time.monotonic()
    for step in range(steps):
        progress = max(step / steps, (time.monotonic() - start) / max(deadline - start, 1e-9))
        if progress >= 1:
            print(f"  out of time after {step} steps", flush=True)
            return
        for group, peak in groups:
            group["lr"] = peak * min((step + 1) / 30, 1, (1 - progress) / 0.6)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = loss_at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % 100 == 0:
            print(f"  step {step:5}  loss {loss.item():.4f}", flush=True)


def adam(parameters: Sequence[torch.Tensor], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=lr, betas=(0.9, 0.98), weight_decay=0.0, fused=True)


def train_text_encoder(pipe: Flux2Pipeline, deadline: float) -> None:
    """Teach the tapped hidden states, from the end of the prompt onwards, to name the scene."""
    chats = [[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in shapes.captions()]
    tokens = pipe.tokenizer.apply_chat_template(
        chats, return_dict=True, return_tensors="pt", padding="max_length", max_length=SHORT_PROMPT
    ).to(DEVICE)
    scenes = shapes.SCENES.to(DEVICE)
    probe = torch.nn.Linear(ENCODER_WIDTH, 3 * len(shapes.COLOURS), device=DEVICE)

    def loss_at(step: int) -> torch.Tensor:
        rows = torch.randint(len(chats), (32,), device=DEVICE)
        mask = tokens.attention_mask[rows]
        # The pipeline pads to 512 tokens and the transformer reads them all: stand in for any of those places.
        positions = torch.arange(SHORT_PROMPT, device=DEVICE).where(
            mask.bool(), torch.randint_like(mask, PADDED_PROMPT)
        )
        states = pipe.text_encoder(
            tokens.input_ids[rows], attention_mask=mask, position_ids=positions, output_hidden_states=True
        ).hidden_states
        taps = torch.stack([states[layer] for layer in ENCODER_TAPS], dim=2)
        after_prompt = F.pad(mask[:, 1:], (0, 1)) == 0
        logits = probe(taps[after_prompt]).unflatten(-1, (3, -1))
        labels = scenes[rows % len(scenes), None, None].expand(-1, SHORT_PROMPT, len(ENCODER_TAPS), -1)[after_prompt]
        return F.cross_entropy(logits.flatten(0, 2), labels.flatten(), label_smoothing=0.05)

    fit(loss_at, [adam([*pipe.text_encoder.parameters(), *probe.parameters()], 2e-3)], 500, deadline)


def random_pictures(count: int, variety: float) -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.randint(len(shapes.SCENES), (count,))
    return rows.to(DEVICE), shapes.draw(shapes.SCENES[rows].to(DEVICE), variety)


def train_vae(pipe: Flux2Pipeline, deadline: float) -> None:
    """Reconstruct from noisy latents, so that the decoder forgives the transformer's small errors."""
    vae = pipe.vae

    def loss_at(step: int) -> torch.Tensor:
        _, pictures = random_pictures(BATCH // 4, variety=5)
        latents = vae.encode(pictures).latent_dist.mode().float()
        # The pipeline standardizes latents with this batch norm's running statistics.
        vae.bn(pipe._patchify_latents(latents.detach().contiguous()))
        noise = 0.2 * torch.rand_like(latents[:, :1, :1, :1]) * latents.std((0, 2, 3), keepdim=True)
        error = vae.decode(latents + noise * torch.randn_like(latents)).sample.float() - pictures
        return error.abs().mean() + 2 * error.square().mean() + 1e-4 * latents.square().mean()

    vae.train()
    fit(loss_at, [adam(list(vae.parameters()), 4e-3)], 1200, deadline)
    vae.eval()


def train_transformer(pipe: Flux2Pipeline, deadline: float, *, variety: float, lr: float, steps: int) -> None:
    """Flow matching on latents and prompt embeddings that are computed once."""
    captions = shapes.captions()
    with torch.no_grad():
        embeddings = torch.cat([pipe.encode_prompt(captions[i : i + 32])[0] for i in range(0, len(captions), 32)])
        batches = (random_pictures(BATCH, variety) for _ in range(100))
        encoded = [(rows, pipe._encode_vae_image(pictures, None)) for rows, pictures in batches]
    scene_of, grids = (torch.cat(column) for column in zip(*encoded, strict=True))
    latents = pipe._pack_latents(grids).contiguous()
    image_ids = pipe._prepare_latent_ids(grids[:1])[0].to(DEVICE)
    text_ids = pipe._prepare_text_ids(embeddings[:1])[0].to(DEVICE)
    # Short padding makes cheap steps; the long ones keep every `max_sequence_length` working.
    lengths = (SHORT_PROMPT, PADDED_PROMPT, SHORT_PROMPT, 96)

    def loss_at(step: int) -> torch.Tensor:
        length = lengths[step % len(lengths)]
        count = BATCH * (len(image_ids) + SHORT_PROMPT) // (len(image_ids) + length)
        rows = torch.randint(len(latents), (count,), device=DEVICE)
        caption_rows = scene_of[rows] + len(shapes.SCENES) * torch.randint_like(rows, len(shapes.PHRASINGS))
        uniform = torch.rand(count, device=DEVICE)
        sigma = 3 * uniform / (1 + 2 * uniform)
        clean = latents[rows]
        noise = torch.randn_like(clean)
        velocity = pipe.transformer(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            encoder_hidden_states=embeddings[:, :length][caption_rows],
            timestep=sigma,
            img_ids=image_ids,
            txt_ids=text_ids[:length],
        ).sample
        return F.mse_loss(velocity.float(), noise - clean)

    matrices, others = [], []
    for name, parameter in pipe.transformer.named_parameters():
        (matrices if "blocks" in name and parameter.ndim == 2 else others).append(parameter)
    muon = torch.optim.Muon(matrices, lr=lr, weight_decay=0.02, adjust_lr_fn="match_rms_adamw")
    fit(loss_at, [muon, adam(others, 0.375 * lr)], steps, deadline)


# Each stage with its share of `--seconds`.
STAGES = {
    "text_encoder": (train_text_encoder, 3),
    "vae": (train_vae, 3),
    "transformer": (partial(train_transformer, variety=5, lr=4e-3, steps=2200), 7),
    # Two blocks cannot make distant edges agree on a place and size, so outlines wobble until those barely vary.
    "polish": (partial(train_transformer, variety=0.4, lr=6e-4, steps=1000), 3),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--seconds", type=float, default=3600, help="shorten the stages to end within this time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    deadline = time.monotonic()
    torch.manual_seed(options.seed)
    resumed = (options.folder / "model_index.json").exists()
    pipe = Flux2Pipeline.from_pretrained(options.folder) if resumed else build_pipeline()
    for stage in options.stages:
        train, share = STAGES[stage]
        deadline += options.seconds * share / sum(STAGES[name][1] for name in options.stages)
        print(stage, flush=True)
        train(pipe.to(DEVICE, torch.float32), deadline)
        pipe.to(dtype=torch.bfloat16).save_pretrained(options.folder)


if __name__ == "__main__":
    main()
