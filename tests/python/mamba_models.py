"""Runs small random transformers models on tegula, and on their stock code. Takes a device; started by a test."""

import importlib
import sys
from unittest import mock

import torch
from counted_library import counted_calls

import tegula

tegula.compat.install()
transformers = importlib.import_module("transformers")

LAYERS = 2
PROMPT = 70


def stock_code(model):
    """Puts back the plain PyTorch functions that transformers replaced with the stand-ins'."""
    module = sys.modules[type(model).__module__]
    names = [name for name in vars(module) if name.endswith(("_chunk_scan", "_selective_state_update"))]
    names += ["causal_conv1d_fn", "causal_conv1d_update"]
    return mock.patch.multiple(module, **{name: getattr(module, name).__wrapped__ for name in names})


def logits(model, tokens, pieces):
    """Feeds the tokens in pieces, each going on from the cache of those before."""
    cache, parts = None, []
    for piece in tokens.split(pieces, dim=1):
        result = model(piece, cache_params=cache, use_cache=True)
        cache = result.cache_params
        parts.append(result.logits)
    return torch.cat(parts, dim=1).detach().double()


def compare(model, pieces, calls, tolerance):
    tokens = torch.randint(100, (2, sum(pieces)), device=model.device)
    with torch.no_grad(), stock_code(model), counted_calls() as counts:
        stock = logits(model, tokens, pieces)
    assert not counts
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode(), counted_calls() as counts:
            error = (logits(model, tokens, pieces) - stock).norm(dim=-1) / stock.norm(dim=-1)
        counts.pop("run_convert", None)
        assert counts == calls, counts
        assert error.max() < tolerance, (type(model).__name__, model.dtype, mode, error.max())


def main(device):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    # Weights and steps are large enough for the state, not the skip connections, to decide the logits.
    sizes = {"vocab_size": 100, "hidden_size": 128, "num_hidden_layers": LAYERS, "initializer_range": 0.2}
    config = transformers.Mamba2Config(**sizes, num_heads=4, head_dim=64, state_size=128, n_groups=2, chunk_size=32)
    model = transformers.Mamba2ForCausalLM(config).to(device).eval()
    calls = {"run_ssd_scan": 2 * LAYERS, "run_ssd_step": 3 * LAYERS}
    calls |= {"run_causal_conv": 2 * LAYERS, "run_causal_conv_step": 3 * LAYERS}
    compare(model, [PROMPT, 1, 1, 9, 1], calls, 1e-4)

    compare(model.eval().bfloat16(), [PROMPT, 1, 1, 9, 1], calls, 0.05)

    # Mamba-1 keeps its own scan, and takes our step.
    model = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)).to(device).eval()
    calls = {"run_causal_conv": LAYERS, "run_causal_conv_step": 2 * LAYERS, "run_ssd_step": 2 * LAYERS}
    compare(model, [5, 1, 1], calls, 1e-4)


if __name__ == "__main__":
    main(sys.argv[1])
