"""Models from transformers and diffusers, unmodified and with no fallback, through both routes.

They are small and random. With `--full-size`, those that name a checkpoint have its size, and on
the CPU its weights.
"""

import copy

import flyback
import pytest
import torch
from torch.utils._pytree import tree_leaves

from ..harness.support import command, compiled, on, saved

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SMALL | {"vocab_size": 100, "intermediate_size": 48, "num_key_value_heads": 1}


@pytest.fixture
def build(request, device):
    import transformers

    def model(kind, checkpoint, small, **full):
        kind = getattr(transformers, kind)
        if not (checkpoint and request.config.getoption("full_size")):
            return kind(kind.config_class(**full | small)).eval()
        if device == "cpu":
            return kind.from_pretrained(checkpoint)
        return kind(kind.config_class(**full)).eval()

    return model


def tokens(length=9):
    return torch.randint(1, 100, (2, length))


def padding_mask():
    return (torch.arange(9) < torch.tensor([[9], [6]])).long()


def bert(build):
    model = build("BertModel", "google-bert/bert-base-uncased", SMALL | {"intermediate_size": 48})
    return model, {"input_ids": tokens(), "attention_mask": padding_mask()}


def gpt2(build):
    model = build("GPT2LMHeadModel", "openai-community/gpt2", SMALL)
    return model, {"input_ids": tokens(), "use_cache": False}


def t5(build):
    small = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": 100}
    model = build("T5ForConditionalGeneration", "google-t5/t5-small", small)
    inputs = {"input_ids": tokens(), "attention_mask": padding_mask(), "use_cache": False}
    return model, inputs | {"decoder_input_ids": tokens(5)}


def whisper_encoder(build):
    small = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
    model = build("WhisperModel", "openai/whisper-tiny", small).encoder
    return model, {"input_features": torch.randn(1, 80, 2 * model.config.max_source_positions)}


def resnet(build):
    small = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model = build("ResNetForImageClassification", "microsoft/resnet-50", small)
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def vit(build):
    small = SMALL | {"intermediate_size": 48}
    model = build("ViTForImageClassification", "google/vit-base-patch16-224", small)
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def llama(build):
    return build("LlamaForCausalLM", None, DECODER), {"input_ids": tokens(), "use_cache": False}


def qwen2(build):
    return build("Qwen2ForCausalLM", None, DECODER), {"input_ids": tokens(), "use_cache": False}


def mixtral(build):
    model = build("MixtralForCausalLM", None, DECODER | {"num_local_experts": 4})
    return model, {"input_ids": tokens(), "use_cache": False}


def pixart(_):
    model = pytest.importorskip("diffusers").PixArtTransformer2DModel(
        **{"num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24},
        **{"num_layers": 1, "sample_size": 8, "caption_channels": 16},
    )
    return model.eval(), {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 9, 16),
        "encoder_attention_mask": padding_mask(),
        "timestep": torch.tensor([3, 500]),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
        "return_dict": False,
    }


def vae_decoder(_):
    model = pytest.importorskip("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[16, 16],
        norm_num_groups=4,
    )
    return model.decoder.eval(), {"sample": torch.randn(1, 4, 6, 6)}


def loaded(model, inputs, folder):
    source = saved(model, (), folder / "model.pt2", kwargs=inputs)
    done = command("compile", source, "-o", folder / "model.fly", "--no-tune")
    assert done.returncode == 0, done.stderr
    return flyback.load(folder / "model.fly")


def assert_close(found, wanted):
    for got, want in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4 * want.abs().max().item())


@pytest.mark.parametrize("route", ["compile", "pt2"])
@pytest.mark.parametrize(
    "make",
    [bert, gpt2, t5, whisper_encoder, resnet, vit, llama, qwen2, mixtral, pixart, vae_decoder],
)
def test_model(make, route, build, device, tmp_path):
    model, inputs = make(build)
    model, inputs = model.to(device), on(device, inputs)
    fast = compiled(model) if route == "compile" else loaded(model, inputs, tmp_path)
    assert_close(fast(**inputs), model(**inputs))


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "Qwen2ForCausalLM"])
def test_an_exported_static_cache_is_state(kind, build, device, tmp_path):
    from transformers import GenerationConfig, TorchExportableModuleWithStaticCache

    model = build(kind, None, DECODER).to(device)
    cache = {"batch_size": 1, "max_cache_len": 8, "device": device}
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    text = tokens(4)[:1].to(device)
    steps = [
        {"input_ids": text[:, [i]], "cache_position": torch.tensor([i], device=device)}
        for i in range(4)
    ]
    program = loaded(TorchExportableModuleWithStaticCache(model), steps[0], tmp_path)
    assert_close(torch.cat([program(**step) for step in steps], 1), model(text).logits)


def test_greedy_generation_gives_eagers_text(build, device):
    # Larger weights keep a random model from saying one word over and over.
    model = build("GPT2LMHeadModel", "openai-community/gpt2", SMALL, initializer_range=0.2)
    model = model.to(device)
    fast = copy.deepcopy(model)
    fast.forward = compiled(fast.forward)
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)
    how = {"max_new_tokens": 12, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    wanted = model.generate(prompt, **how)
    assert wanted[0, 5:].unique().numel() > 3
    assert torch.equal(fast.generate(prompt, **how), wanted)
