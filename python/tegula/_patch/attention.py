"""DeepSeek's attention in transformers, decoding on the latent cache.

The stock `forward` stays, with each model's own projections and RoPE. It caches latents, expands all of them into keys
and values, and calls the attention function that its config names. We skip the expansion, and name our own function.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tegula._patch.layers import NOT_BARE, is_bare
from tegula.mla import mla_decode

CLASSES = {
    "AXK1Attention",
    "DeepseekV2Attention",
    "DeepseekV3Attention",
    "Glm4MoeLiteAttention",
    "KimiLinearAttention",
    "LongcatFlashMLA",
    "MiniCPM3Attention",
    "Mistral4Attention",
    "YoutuAttention",
}
EFFECT = "decodes on the latent cache, with absorbed weights"

_NAME = "tegula_latent"
_MOST_QUERIES = 16
"""A masked call reads the cache once for each query, so longer pieces are better off with expanded keys."""


def resembles(module: nn.Module) -> bool:
    return hasattr(module, "kv_a_proj_with_mqa")


def obstacle(module: Any) -> str | None:
    return None if is_bare(module.kv_b_proj, "Linear") else f"kv_b_proj {NOT_BARE}"


def apply(module: Any) -> None:
    if not isinstance(module.config, _View):
        module.config = _View(module.config, _attn_implementation=_NAME)
        module.expand_kv = _keep_latents


class _View:
    """An object, with some attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        self.original = original
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # Copying and pickling ask an empty object for these.
            raise AttributeError(name)
        return getattr(self.original, name)


def _keep_latents(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rope


def _attend(
    module: Any, query: Tensor, latent: Tensor, rope: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Take query [batch, heads, queries, width] and the cache's two parts [batch, 1, keys, width]."""
    config = module.config.original
    wants_weights = options.get("output_attentions", config.output_attentions)
    if wants_weights or options.get("dropout") or obstacle(module) or not _is_decoding(config, query, latent, mask):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        stock = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
        keys, values = type(module).expand_kv(module, latent, rope)
        return stock(_View(module, config=config), query, keys, values, mask, **options)  # type: ignore[no-any-return]

    batch, heads, queries, _ = query.shape
    plain = module.qk_nope_head_dim
    weights = module.kv_b_proj.weight.view(heads, -1, latent.shape[-1])
    by_head = query.transpose(0, 1)
    q = torch.bmm(by_head[..., :plain].flatten(1, 2), weights[:, :plain]).view(heads, batch, queries, -1)
    if mask is not None and mask.dim() == 2:
        mask = mask[:, None, None].bool()
    attend = _attend_with_kernel if _kernel_takes(q, query, latent, rope, mask) else _attend_with_pytorch
    out = attend(q, by_head[..., plain:], latent, rope, mask, options["scaling"])
    out = torch.bmm(out.flatten(1, 2), weights[:, plain:].mT)
    return out.view(heads, batch, queries, -1).permute(1, 2, 0, 3), None


def _is_decoding(config: Any, query: Tensor, latent: Tensor, mask: Any) -> bool:
    """Whether a few queries meet a longer cache, under a mask that says all that there is to say."""
    queries, keys = query.shape[2], latent.shape[2]
    if queries > _MOST_QUERIES or queries >= keys:
        return False
    if config._attn_implementation in ("eager", "sdpa"):
        return queries == 1 if mask is None else mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[3] == keys
    flash = config._attn_implementation in ("flash_attention_2", "flash_attention_3")
    return flash and queries == 1 and (mask is None or mask.shape[1:] == (keys,))


def _kernel_takes(q: Tensor, query: Tensor, latent: Tensor, rope: Tensor, mask: Tensor | None) -> bool:
    tensors = (q, query, latent, rope)
    return (
        q.dtype in (torch.bfloat16, torch.float16)
        and all(x.dtype == q.dtype for x in tensors)
        and (mask is None or mask.dtype == torch.bool)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


def _attend_with_kernel(
    q: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Queries and the result are [heads, batch, queries, width]. Each request's cache is one page."""
    _, batch, queries, _ = q.shape
    keys = latent.shape[2]
    lengths = indices = None
    if mask is None:
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=q.device)
    else:  # A list of keys can say whatever a mask says, and the host need not look at it.
        slots = torch.arange(batch * keys, dtype=torch.int32, device=q.device).view(batch, 1, keys)
        indices = torch.where(mask[:, 0], slots, -1).expand(batch, queries, keys)
    out, _ = mla_decode(
        q.permute(1, 2, 0, 3), latent.transpose(1, 2), lengths,
        q_rope=q_rope.permute(1, 2, 0, 3), cache_rope=rope.transpose(1, 2), indices=indices, scale=scale,
    )  # fmt: skip
    return out.permute(2, 0, 1, 3)


def _attend_with_pytorch(
    q: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """The same, for float32, additive masks and gradients."""
    scores = torch.einsum("hbqw,bkw->hbqk", q, latent[:, 0]) + torch.einsum("hbqw,bkw->hbqk", q_rope, rope[:, 0])
    scores = scores * scale
    if mask is not None:
        lowest = torch.finfo(scores.dtype).min
        scores = scores.where(mask[:, 0], lowest) if mask.dtype == torch.bool else scores + mask[:, 0]
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(latent.dtype)
    return torch.einsum("hbqk,bkw->hbqw", weights, latent[:, 0])


AttentionInterface.register(_NAME, _attend)
