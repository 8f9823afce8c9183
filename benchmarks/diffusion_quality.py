"""What calibration gains on a small Z-Image pipeline that this script trains to draw coloured shapes.

    python -m benchmarks.diffusion_quality WORK

It is run as a module, since transformers would import this folder's kernels.py for a package of that name.
A pipeline that is in WORK already is not trained again. The judged prompts and seeds are not those of calibration.
"""

import itertools
import random
import sys
from pathlib import Path

import diffusers
import tokenizers
import torch
import transformers
from torch.nn import functional

import narrowcast as nc
from benchmarks.timing import table

SIDE, LATENT_CHANNELS, TEXT_WIDTH = 40, 4, 64
COLOURS = {
    "red": (0.9, -0.8, -0.8),
    "green": (-0.8, 0.6, -0.7),
    "blue": (-0.8, -0.5, 0.9),
    "yellow": (0.9, 0.8, -0.8),
    "white": (0.9, 0.9, 0.9),
    "black": (-0.9, -0.9, -0.9),
}
SHAPES = {  # each a distance from the centre
    "circle": torch.hypot,
    "square": lambda x, y: torch.maximum(x.abs(), y.abs()),
    "diamond": lambda x, y: 0.8 * (x.abs() + y.abs()),
    "bar": lambda x, y: torch.maximum(0.7 * x.abs(), 2.5 * y.abs()),
}
SCENES = [(ink, shape, ground) for ink, ground in itertools.permutations(COLOURS, 2) for shape in SHAPES]
PICTURES, VAE_STEPS, DENOISER_STEPS, BATCH = 3000, 500, 2000, 16
SAMPLING = {"steps": 12, "size": f"{SIDE}x{SIDE}", "guidance": 2.0}
CALIBRATED, JUDGED = 16, 32
CASES = (("nvfp4", "comfyui"), ("Q4_0", "gguf"), ("mxfp4", "vllm-omni"), ("int8", "comfyui"), ("fp8", "comfyui"))


def prompt(scene: tuple[str, str, str]) -> str:
    return "a {} {} on {}".format(*scene)


def draw(scene: tuple[str, str, str]) -> torch.Tensor:
    ink, shape, ground = scene
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    distance = SHAPES[shape](x - random.uniform(-0.35, 0.35), y - random.uniform(-0.35, 0.35))
    cover = ((random.uniform(0.35, 0.6) - distance) * SIDE / 2).clamp(0, 1)
    return torch.lerp(*(torch.tensor(COLOURS[name])[:, None, None] for name in (ground, ink)), cover)


def fit(model: torch.nn.Module, loss_of, steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.05)
    for step in range(steps):
        loss = loss_of(torch.randint(PICTURES, (BATCH,)))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"{type(model).__name__}, step {step}: loss {loss.item():.4f}", file=sys.stderr)


def untrained() -> diffusers.ZImagePipeline:
    words = ["<pad>", "<start>", "a", "on", *COLOURS, *SHAPES]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "<start> {{ messages[0]['content'] }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", chat_template=template
    )
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    encoder = transformers.Qwen3Config(vocab_size=len(words), num_hidden_layers=2, head_dim=32, **sizes)
    widths, depths = (16, 16, 16), (1, 1, 1)
    vae = diffusers.AutoencoderTiny(
        encoder_block_out_channels=widths,
        decoder_block_out_channels=widths,
        num_encoder_blocks=depths,
        num_decoder_blocks=depths,
        latent_channels=LATENT_CHANNELS,
    )
    sizes = {"dim": 96, "n_layers": 4, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [16] * 3}
    denoiser = diffusers.ZImageTransformer2DModel(in_channels=LATENT_CHANNELS, cap_feat_dim=TEXT_WIDTH, **sizes)
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
        torch.nn.init.normal_(token, std=0.02)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.ZImagePipeline(scheduler, vae, transformers.Qwen3Model(encoder).eval(), tokenizer, denoiser)


def train(folder: Path) -> None:
    """The autoencoder, and then the denoiser by flow matching. The text encoder stays random."""
    random.seed(0)
    torch.manual_seed(0)
    pipeline, scenes = untrained(), random.choices(SCENES, k=PICTURES)
    vae, denoiser, pictures = pipeline.vae, pipeline.transformer, torch.stack([draw(scene) for scene in scenes])

    def reconstruction_loss(batch: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(vae.decoder(vae.encoder(pictures[batch[:8]])), pictures[batch[:8]])

    fit(vae, reconstruction_loss, VAE_STEPS, 4e-3)
    with torch.no_grad():
        latents = torch.cat([vae.encoder(some) for some in pictures.split(100)])
        texts = {text: pipeline._encode_prompt(text, max_sequence_length=8)[0] for text in ["", *map(prompt, SCENES)]}
    vae.register_to_config(shift_factor=float(latents.mean()), scaling_factor=1 / float(latents.std()))
    latents = ((latents - latents.mean()) / latents.std())[:, :, None]

    def flow_loss(batch: torch.Tensor) -> torch.Tensor:
        clean, noise, times = latents[batch], torch.randn_like(latents[batch]), torch.randn(BATCH).sigmoid()
        noisy = torch.lerp(noise, clean, times.view(-1, 1, 1, 1, 1))
        given = [texts["" if random.random() < 0.1 else prompt(scenes[number])] for number in batch]
        return functional.mse_loss(torch.stack(denoiser(list(noisy), times, given)[0]), clean - noise)

    fit(denoiser, flow_loss, DENOISER_STEPS, 1e-3)
    denoiser.bfloat16()
    pipeline.save_pretrained(folder)


def measure(work: Path) -> str:
    prompts = random.Random(0).sample([prompt(scene) for scene in SCENES], CALIBRATED + JUDGED)
    (work / "calibration.txt").write_text("\n".join(prompts[:CALIBRATED]))
    (work / "judged.txt").write_text("\n".join(prompts[CALIBRATED:]))
    calibration = {f"calibration_{name}": value for name, value in SAMPLING.items()}
    calibration |= {"calibrate": work / "calibration.txt", "calibration_samples": CALIBRATED}
    judging = SAMPLING | {"text": work / "judged.txt", "samples": JUDGED, "seed": 1000}
    rows = []
    for (format, layout), level in itertools.product(CASES, (None, "search", "feedback")):
        out, data = work / f"{format}-{level}", calibration | {"calibration_level": level} if level else {}
        nc.quantize_checkpoint(work / "pipeline", out, format, layout=layout, overwrite=True, **data)
        found = nc.evaluate_checkpoint(work / "pipeline", out, html=out.with_suffix(".html"), **judging)
        cells = ["{value:.2%} ± {standard_error:.2%}".format_map(found[key]) for key in ("output_error", "image_error")]
        rows.append([f"`{format}`", f"`{layout}`", level or "none", *cells])
        print(*rows[-1], file=sys.stderr)
    return table(["Format", "Layout", "Calibration", "Output error", "Pixel error"], rows)


if __name__ == "__main__":
    work = Path(sys.argv[1])
    if not (work / "pipeline").exists():
        train(work / "pipeline")
    print(measure(work))
