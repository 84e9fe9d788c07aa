"""Public architectures that the zoo lacks, which check that its speed carries over.

python -m zoo.measure --also benchmarks.unseen --only unseen/ --engines flyback inductor
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo import BF16, Built, First, add, from_transformers
from zoo.diffusion import noise
from zoo.encoders import text, waveform
from zoo.language import decode, prefill, sizes
from zoo.others import mlp
from zoo.vision import from_timm, pixels

FROM_TIMM = (
    *("densenet121", "inception_v3", "regnety_016", "resnext50_32x4d", "ghostnet_100"),
    *("mobilevit_s", "maxvit_tiny_tf_224", "poolformer_s12", "resmlp_24_224", "levit_128"),
    *("convnextv2_nano", "eva02_small_patch14_336", "repvit_m1", "hrnet_w18_small"),
    *("fastvit_t8", "focalnet_tiny_srf", "resnest26d"),
)
PHI3 = "Phi3", sizes(3072, 8192, 32, 32)
GEMMA3_1B = "Gemma3", sizes(1152, 6912, 4, 1, head_dim=256, sliding_window=512)
MIXTRAL = "Mixtral", sizes(1024, 3584, 16, 4, num_local_experts=8)
NEOX = "GPTNeoX", dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=16)
DEEPSEEK_LITE = (
    "DeepseekV3",
    sizes(2048, 10944, 16, 16, moe_intermediate_size=1408, n_routed_experts=32, q_lora_rank=768)
    | dict(n_group=4, topk_group=2, num_experts_per_tok=6, first_k_dense_replace=1),
)


def unet(full: bool) -> Built:
    from diffusers import UNet2DModel

    model: Any = UNet2DModel(block_out_channels=(128, 256, 256, 512), layers_per_block=1)
    inputs = noise(8, 3, 128, 128) if full else noise(1, 3, 32, 32), torch.tensor([500])
    return First(model.to(BF16), "sample", "timestep"), inputs


def dit(full: bool) -> Built:
    from diffusers import DiTTransformer2DModel

    batch, depth = (16, 8) if full else (1, 1)
    model: Any = DiTTransformer2DModel(num_layers=depth)
    inputs = noise(batch, 4, 32, 32), torch.full((batch,), 500), torch.arange(batch)
    return First(model.to(BF16), "hidden_states", "timestep", "class_labels"), inputs


def vocoder(full: bool) -> Built:
    model = from_transformers("SpeechT5HifiGan", initializer_range=0.05, normalize_before=False)
    return model, (noise(4, 512, 80) if full else noise(1, 32, 80),)


def codec(full: bool) -> Built:
    decoder = from_transformers("DacModel").get_submodule("decoder")
    return decoder, (noise(2, 1024, 256 if full else 4),)


def mimi_encoder(full: bool) -> Built:
    from transformers.models.mimi.modeling_mimi import MimiConfig, MimiEncoder

    return MimiEncoder(MimiConfig()).to(BF16), (
        noise(4, 1, 240_000) if full else noise(1, 1, 3840),
    )


class HashGrid(nn.Module):
    """Instant-NGP: at each level, a point blends the hashed rows of its cell's eight corners."""

    def __init__(self, levels: int, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 2) for _ in range(levels))
        self.corners = nn.Buffer(torch.cartesian_prod(*[torch.arange(2)] * 3))
        self.head, self.rows = mlp(2 * levels, 64, 16), rows

    def forward(self, points: Tensor) -> Tensor:
        features = []
        for level, table in enumerate(self.tables):
            scaled = points[:, None] * int(16 * 1.38**level)
            x, y, z = (scaled.floor().long() + self.corners).unbind(-1)
            rows = table((x ^ y * 2654435761 ^ z * 805459861) % self.rows)
            weights = torch.where(self.corners == 1, scaled.frac(), 1 - scaled.frac()).prod(-1)
            features.append((rows * weights[..., None]).sum(1))
        return self.head(torch.cat(features, -1))  # type: ignore[no-any-return]


def hash_grid(full: bool) -> Built:
    return HashGrid(16, 1 << 19 if full else 1 << 10), (torch.rand(1 << 18 if full else 512, 3),)


class Function(nn.Module):
    def __init__(self, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = forward


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of all pairs of boxes, as a detector's matcher takes it."""
    a = a[:, None]
    overlap = (a[..., 2:].minimum(b[:, 2:]) - a[..., :2].maximum(b[:, :2])).clamp(min=0).prod(-1)
    hull = (a[..., 2:].maximum(b[:, 2:]) - a[..., :2].minimum(b[:, :2])).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1) - overlap
    return overlap / union - (hull - union) / hull


def boxes(full: bool) -> Built:
    counts = (8192, 4096) if full else (256, 128)
    return Function(generalized_iou), tuple(
        torch.rand(n, 2, 2).cumsum(1).flatten(1) for n in counts
    )


def gravity(points: Tensor, masses: Tensor) -> Tensor:
    gaps = points - points[:, None]
    return (gaps * (masses * (gaps.square().sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)


def bodies(full: bool) -> Built:
    count = 8192 if full else 256
    return Function(gravity), (torch.randn(count, 3), torch.rand(count))


def fnet(full: bool) -> Built:
    model = from_transformers("FNetModel", torch.float32, num_hidden_layers=2)
    return First(model, "input_ids"), (torch.randint(1000, (8, 512) if full else (1, 64)),)


def translation(kind: str, full: bool, **config: Any) -> Built:
    model = from_transformers(kind, **config)
    source, target = (torch.randint(3, 1000, (16, n) if full else (1, n // 4)) for n in (512, 128))
    return First(model, "input_ids", "decoder_input_ids", use_cache=False), (source, target)


add("unseen", {name: partial(from_timm, name, 32) for name in FROM_TIMM})
add(
    "unseen",
    {
        "dinov2": partial(pixels, "Dinov2Model", 16, 224, num_hidden_layers=4),
        "depth-anything": partial(pixels, "DepthAnythingForDepthEstimation", 4, 518),
        "mpnet": partial(text, "MPNetModel", 32, 256, num_hidden_layers=4),
        "convbert": partial(text, "ConvBertModel", 16, 256, num_hidden_layers=4),
        "bart": partial(translation, "BartModel", encoder_layers=2, decoder_layers=2),
        "conformer": partial(waveform, "Wav2Vec2ConformerModel", num_hidden_layers=2),
        "hifi-gan": vocoder,
        "dac-decoder": codec,
        "mimi-encoder": mimi_encoder,
        "hash-grid": hash_grid,
        "box-iou": boxes,
        "n-body": bodies,
        "fnet": fnet,
        "ddpm-unet": unet,
        "dit": dit,
        "phi3-decode-1": partial(decode, PHI3, 4, 1, None),
        "gemma3-1b-prefill": partial(prefill, GEMMA3_1B, 6, 2048, None),
        "neox-decode-16": partial(decode, NEOX, 4, 16, None),
        "mixtral-decode-8": partial(decode, MIXTRAL, 4, 8, None),
        "deepseek-prefill": partial(prefill, DEEPSEEK_LITE, 2, 1024, None),
    },
)
