"""Small random transformers models of every family that `tegula.patch` knows."""

import copy

import torch
import transformers

import tegula

VOCABULARY = 100

# Weights are large enough for the states and the attention, not the skip connections, to decide the logits.
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
_DENSE = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 16}
_FALCON = {
    **_DENSE, **_MAMBA, "model_type": "falcon_h1", "mamba_d_ssm": 128, "ssm_in_multiplier": 1.25,
    "ssm_multipliers": [0.5, 1.0, 1.5, 0.75, 2.0],
}  # fmt: skip
MAMBA = {
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 2, "chunk_size": 16, "use_bias": True},
    "bamba": {**_DENSE, **_MAMBA, "attn_layer_indices": [1], "mamba_conv_bias": False, "mamba_d_conv": 3},
    "zamba2": {
        **_DENSE, "n_mamba_heads": 4, "mamba_d_state": 16, "mamba_ngroups": 2, "chunk_size": 16,
        "layers_block_type": ["mamba", "hybrid"], "time_step_min": 0.05,
    },
    "falcon_h1": _FALCON,
    "falcon_h1-norm": {**_FALCON, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "granitemoehybrid": {
        **_DENSE, **_MAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 2, "num_experts_per_tok": 2,
        "shared_intermediate_size": 64,
    },
    "nemotron_h": {
        **_DENSE, "head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2,
        "chunk_size": 16, "layers_block_type": ["mamba", "attention"], "time_step_min": 0.05,
    },
}  # fmt: skip

_LATENT = {**_DENSE, "kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
# Every token meets every expert, so that rounding cannot change its route.
_EXPERTS = {
    **_LATENT, "v_head_dim": 24, "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "n_group": 1, "topk_group": 1,
}  # fmt: skip
MLA = {
    "deepseek_v2": {**_EXPERTS, "q_lora_rank": None, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "deepseek_v3": _EXPERTS,
    "axk1": _EXPERTS,
    "glm4_moe_lite": _EXPERTS,
    "kimi_linear": {**_EXPERTS, "layer_types": ["full_attention"] * 2, "num_local_experts": 2},
    "longcat_flash": {
        **_EXPERTS,
        "num_layers": 1,
        "head_dim": 16,
        "expert_ffn_hidden_size": 32,
        "zero_expert_num": 1,
        "moe_topk": 3,
    },
    "minicpm3": {**_LATENT, "v_head_dim": 24},
    "mistral4": _EXPERTS,
    "youtu": {**_LATENT, "v_head_dim": 24},
}


def build(family, device="cpu", dtype=torch.float32, **options):
    config = transformers.AutoConfig.for_model(**{"model_type": family, **_SIZES, **(MAMBA | MLA)[family]})
    kind = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))
    model = kind._from_config(config, **options)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # Biases start as zeros and gains as ones, which would hide a mix-up.
                weight += 0.2 * torch.randn_like(weight)
    return model.to(device, dtype).eval()


def patched_copy(model):
    twin = copy.deepcopy(model)
    report = tegula.patch(twin)
    assert report.patched, report
    assert not report.skipped, report
    return twin


def logits(model, tokens, pieces, mask=None, cache=None):
    """Feeds the tokens in pieces, each going on from the cache of those before. Padding's logits are left out."""
    name = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
    parts, end = [], 0
    for piece in tokens.split(pieces, dim=1):
        end += piece.shape[1]
        result = model(piece, attention_mask=None if mask is None else mask[:, :end], use_cache=True, **{name: cache})
        cache = result[name]
        parts.append(result.logits)
    joined = torch.cat(parts, dim=1).double()
    return joined.flatten(0, 1) if mask is None else joined[mask.bool()]


def worst_error(found, expected):
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().detach())
