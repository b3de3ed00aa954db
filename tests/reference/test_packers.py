"""Checkpoints packed by the quantisers' own code, against transformers on the same weights."""

import importlib.util
import json
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import packing, rows
from support.program import logits
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT = list(range(3, 33))
GROUP = 64


@pytest.fixture
def module_of(monkeypatch):
    """Imports one module without its packages' __init__, which need an older transformers."""

    def load(name):
        top, *inner = name.split(".")
        spec = importlib.util.find_spec(top)
        if spec is None:
            pytest.skip(f"the package that provides {top} is not installed")
        root = Path(spec.origin).parent
        for folder in [root, *(init.parent for init in root.glob("*/**/__init__.py"))]:
            package = types.ModuleType(".".join((top, *folder.relative_to(root).parts)))
            package.__path__ = [str(folder)]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        return importlib.import_module(".".join((top, *inner)))

    return load


def snap_to_grid(linear, bits, group=GROUP, **options):
    """Gives the layer weights that the returned grid holds exactly."""
    rng = np.random.default_rng(torch.randint(1 << 30, ()).item())
    grid = packing.random_grid(rng, *linear.weight.shape, bits, group, **options)
    # AutoGPTQ cannot store a zero of 0.
    grid.zeros = np.maximum(grid.zeros, 1)
    linear.weight.data = torch.tensor(grid.values())
    return torch.tensor(grid.scales), torch.tensor(grid.zeros).float(), torch.tensor(grid.groups)


def assert_matches_transformers(folder, pack, settings, save=None):
    torch.manual_seed(0)
    config = packing.llama_config()
    model = LlamaForCausalLM(LlamaConfig(**config, initializer_range=0.1))
    tensors = model.state_dict()
    for name, linear in model.named_modules():
        if name.endswith("_proj"):
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": part for key, part in pack(linear).items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    if save:
        torch.save(tensors, save)
    else:
        save_file({key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors")
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0, -1].numpy()
    actual = logits(save or folder, PROMPT)[0][0]
    assert np.linalg.norm(actual - expected) < 0.04 * np.linalg.norm(expected)


def pack_with_auto_gptq(module_of, bits, act_order):
    layers = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def pack(linear):
        grid = snap_to_grid(linear, bits, shuffled=act_order)
        layer = layers.QuantLinear(bits, GROUP, linear.in_features, linear.out_features, False)
        layer.pack(linear, *grid)
        return layer.state_dict() | {"scales": layer.scales.half()}

    return pack


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("act_order", [False, True])
def test_auto_gptq(tmp_path, module_of, bits, act_order):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": act_order}
    assert_matches_transformers(tmp_path, pack_with_auto_gptq(module_of, bits, act_order), settings)


def test_an_undeclared_pt_with_qzeros_beside_its_config_folder(tmp_path, module_of):
    with_g_idx = pack_with_auto_gptq(module_of, 4, False)

    def pack(linear):
        parts = with_g_idx(linear)
        return {key: parts[key] for key in ("qweight", "qzeros")} | {
            "scales": parts["scales"].float()
        }

    assert_matches_transformers(tmp_path / "llama-7b", pack, None, tmp_path / "llama-7b-4bit.pt")


def test_auto_awq(tmp_path, module_of):
    layers = module_of("awq.modules.linear.gemm")

    def pack(linear):
        scales, zeros, _ = snap_to_grid(linear, 4)
        layer = layers.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
        return layer.state_dict()

    settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP}
    assert_matches_transformers(tmp_path, pack, settings)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group", [GROUP, -1])
def test_compressed_tensors(tmp_path, bits, symmetric, group):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    weights = {"num_bits": bits, "symmetric": symmetric, "group_size": group}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    settings = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")

    def pack(linear):
        scales, zeros, _ = snap_to_grid(linear, bits, group, symmetric=symmetric, dtype="BF16")
        parts = {
            "weight": linear.weight.data,
            "weight_scale": scales,
            "weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8),
        }
        packed = compressors.PackedQuantizationCompressor.compress(parts, scheme)
        return packed | {"weight_scale": scales.bfloat16()}

    assert_matches_transformers(tmp_path, pack, settings.model_dump(mode="json"))


def pack_block_fp8(linear, block):
    outputs, inputs = linear.weight.shape
    tiles = linear.weight.data.view(outputs // block[0], block[0], inputs // block[1], block[1])
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    scales *= 1 + torch.rand_like(scales)
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    linear.weight.data = (codes.float() * scales).view(outputs, inputs)
    return {"weight": codes.view(outputs, inputs), "weight_scale_inv": scales[:, 0, :, 0]}


def test_block_fp8(tmp_path):
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [64, 128],
    }
    assert_matches_transformers(tmp_path, partial(pack_block_fp8, block=(64, 128)), settings)


@pytest.mark.parametrize(
    ("name", "dtype"), [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)]
)
def test_every_fp8_code_unpacks_as_in_torch(name, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(dtype).float().numpy()
    np.testing.assert_array_equal(rows.unpack(name, 256, codes.numpy())[0], expected)
