"""Checkpoints in FP8 and MXFP4, and torchao's 4 bits."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import devshim

pytestmark = pytest.mark.skipif(devshim.device().type != "cpu", reason="DirectML's torch lacks these formats")
TOKENS = torch.arange(8)[None]


def assert_loads_as(model, folder, weights, **quantization):
    save_file({name: value.contiguous() for name, value in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**model.config.to_dict(), "quantization_config": quantization}))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", dtype=torch.bfloat16)
    got, expected = loaded(TOKENS.cuda()).logits.cpu(), model.eval()(TOKENS).logits
    assert (got - expected).norm() < 0.05 * expected.norm()


def test_fp8(tmp_path):
    if not hasattr(transformers, "FineGrainedFP8Config"):
        pytest.skip("this transformers has no FP8")
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_bias=True, **sizes))
    weights = dict(model.state_dict())
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = 2.0 ** -torch.randint(8, 12, [size // 128 for size in weights[name].shape])
        spread = torch.kron(scales, torch.ones(128, 128))
        codes = (weights[name] / spread).to(torch.float8_e4m3fn)
        weights[name].copy_(codes.float() * spread)
        weights |= {name: codes, f"{name}_scale_inv": scales}
    assert_loads_as(model, tmp_path, weights, quant_method="fp8", weight_block_size=[128, 128])


def test_mxfp4(tmp_path):
    if not hasattr(transformers, "GptOssConfig"):
        pytest.skip("this transformers has no MXFP4")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 16}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 1, "num_experts_per_tok": 1}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, **counts))
    weights = dict(model.state_dict())
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        # The codes 0 to 4 are halves, and the code's top bit is the sign.
        sizes, signs = (torch.randint(most, weights[name].mT.shape) for most in (5, 2))
        weights.pop(name).copy_((sizes * (1 - 2 * signs)).mT / 16)
        codes = (sizes + 8 * signs).byte().unsqueeze(2)
        weights[f"{name}_blocks"] = codes[..., 1::2] * 16 + codes[..., ::2]
        weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 3, dtype=torch.uint8)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    assert_loads_as(model, tmp_path, weights, quant_method="mxfp4", modules_to_not_convert=kept)


def test_torchao_int4():
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(1024, 64)).to("cuda", torch.bfloat16)
    x = torch.randn(2, 1024).to("cuda", torch.bfloat16)
    expected = model(x)
    config = quantization.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
    quantization.quantize_(model, config)
    assert model[0].weight.qdata.dtype is torch.int32 and (model(x) - expected).norm() < 0.1 * expected.norm()
