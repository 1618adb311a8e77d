"""Rows for transformers models after `tegula.patch`: real layer sizes, random weights, four layers and no head.

A row named `mixer-*` runs one Mamba-2 mixer without its two projections.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from tegula._patch import patch
from tegula.bench._row import Call, Row, Work, import_peer

_LAYERS = 4

CONFIGS: dict[str, dict[str, Any]] = {
    "mamba2-130m": {"model_type": "mamba2", "hidden_size": 768, "num_heads": 24, "n_groups": 1},
    "mamba2-2.7b": {"model_type": "mamba2", "hidden_size": 2560, "num_heads": 80, "n_groups": 1},
    "bamba-9b": {
        "model_type": "bamba", "hidden_size": 4096, "intermediate_size": 14336, "mamba_n_heads": 128,
        "mamba_d_state": 128, "attn_layer_indices": [3],
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2", "hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None,
        "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
        "first_k_dense_replace": 0,
    },
}  # fmt: skip


class _Job(NamedTuple):
    model: str
    phase: str
    batch: int
    length: int
    """Of the prompt; for decoding, of the cache."""
    mixer_only: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}/{'mixer-' * self.mixer_only}{self.phase} {self.batch}x{self.length}"

    @property
    def tokens(self) -> int:
        return self.batch * (1 if "decode" in self.phase else self.length)


_GPU_JOBS = [
    *(
        _Job(model, *job, mixer_only)
        for model, mixer_only in (("mamba2-2.7b", True), ("mamba2-2.7b", False), ("bamba-9b", False))
        for job in (
            ("prefill", 1, 2048), ("prefill", 8, 4096), ("decode", 1, 16), ("decode", 128, 16),
            ("train", 1, 2048), ("train", 8, 4096),
        )
    ),
    *(_Job("deepseek-v2-lite", "decode", batch, 16384) for batch in (1, 8, 32)),
    _Job("deepseek-v2-lite", "padded-decode", 32, 16384),
]  # fmt: skip
_CPU_JOBS = [
    *(
        _Job("mamba2-130m", *job, mixer_only)
        for mixer_only in (True, False)
        for job in (("prefill", 1, 256), ("decode", 1, 16), ("train", 1, 256))
    ),
    _Job("deepseek-v2-lite", "decode", 1, 4096),
]


def rows(device: torch.device) -> Iterator[Row]:
    has_peer = device.type == "cuda" and import_peer("mamba_ssm.ops.triton.ssd_combined") is not None
    for job in _CPU_JOBS if device.type == "cpu" else _GPU_JOBS:
        peers = {"transformers": partial(_prepare, job, _plain_pytorch)}
        if has_peer and not job.model.startswith("deepseek"):
            peers["with mamba_ssm"] = partial(_prepare, job, _installed_kernels)
        build = partial(_build_mixer if job.mixer_only else _build, job.model, device)
        work = _mixer_work(job) if job.mixer_only else _work(job)
        yield Row(job.name, work, build, partial(_prepare_patched, job), peers, tokens=job.tokens)


def _build(name: str, device: torch.device) -> Any:
    config = transformers.AutoConfig.for_model(**CONFIGS[name], num_hidden_layers=_LAYERS, vocab_size=1024)
    with device:
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    for path, weight in model.named_parameters():
        if path.endswith((".A_log", ".D", ".dt_bias")):  # Mamba-2 keeps these in float32.
            weight.data = weight.data.float()
    return model


class _NoProjection(torch.nn.Identity):
    weight = bias = None


def _build_mixer(name: str, device: torch.device) -> Any:
    model = _build(name, device)
    mixer = model.layers[0].mixer
    mixer.config, mixer.in_proj, mixer.out_proj = model.config, _NoProjection(), _NoProjection()
    return mixer


def _projected_width(mixer: Any) -> int:
    return int(mixer.intermediate_size + mixer.conv_dim + mixer.num_heads)


def _mixer_work(job: _Job) -> Work:
    """The tokens, their gradients, and the states of a step."""
    mixer = _build_mixer(job.model, torch.device("meta"))
    inputs, outputs = (2 * job.tokens * width for width in (_projected_width(mixer), mixer.intermediate_size))
    if job.phase == "train":
        return Work(inputs, outputs).trained()
    states = 4 * job.batch * mixer.intermediate_size * mixer.ssm_state_size if job.phase == "decode" else 0
    return Work(inputs + states, outputs + states)


def _work(job: _Job) -> Work:
    """The weights that every token meets, and a latent cache."""
    model = _build(job.model, torch.device("meta"))
    config = model.config
    weights = sum(
        weight.numel() * config.num_experts_per_tok // len(weight) if ".experts." in name else weight.numel()
        for name, weight in model.named_parameters()
        if "embed" not in name
    )
    cached = 0
    if job.model.startswith("deepseek"):
        cached = _LAYERS * job.batch * job.length * (config.kv_lora_rank + config.qk_rope_head_dim)
    return Work(2 * (weights + cached), 0, (6 if job.phase == "train" else 2) * weights * job.tokens)


def _plain_pytorch(model: Any) -> AbstractContextManager[Any]:
    """Take away the kernels that transformers found when it imported the model's file."""
    module = sys.modules[type(model).__module__]
    names = [name for name in vars(module) if name.startswith(("mamba2_", "causal_conv1d_"))]
    return mock.patch.dict(vars(module), {name: inspect.unwrap(getattr(module, name)) for name in names})


def _installed_kernels(model: Any) -> AbstractContextManager[Any]:
    """mamba_ssm's function for a whole mixer needs causal-conv1d. Without that, transformers can call the parts."""
    if import_peer("causal_conv1d.cpp_functions") is not None:
        return nullcontext()
    module = sys.modules[type(model).__module__]
    return mock.patch.dict(vars(module), mamba2_split_conv1d_scan_combined=lambda *_, **__: None)


def _prepare_patched(job: _Job, model: Any) -> Call:
    twin = copy.deepcopy(model)
    if not patch(twin).patched:
        raise RuntimeError(str(patch(twin)))
    return _prepare(job, lambda _: nullcontext(), twin)


def _prepare(job: _Job, kernels: Callable[[Any], AbstractContextManager[Any]], model: Any) -> Call:
    trains = job.phase == "train"
    model.train(trains)
    context = kernels(model)
    with context, torch.no_grad():
        run = (_mixer if job.mixer_only else _decoder if "decode" in job.phase else _reader)(job, model)

    def call(kernel: str | None = None) -> object:
        if kernel is not None:
            raise ValueError(f"a model runs several operations, so no kernel can be forced, found {kernel!r}")
        with context, torch.set_grad_enabled(trains):
            return run()

    return call


def _mixer(job: _Job, mixer: Any) -> Callable[[], object]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=mixer.D.device)

    width = _projected_width(mixer)
    if job.phase == "decode":
        cache = transformers.DynamicCache(config=mixer.config)
        mixer(normal(1, job.length, width), cache)
        cache.layers[0].reorder_cache(torch.zeros(job.batch, dtype=torch.long, device=mixer.D.device))
        return partial(mixer, normal(job.batch, 1, width), cache)
    x = normal(job.batch, job.length, width)
    if job.phase == "prefill":
        return partial(mixer, x)
    inputs, dout = [x.requires_grad_(), *mixer.parameters()], normal(job.batch, job.length, mixer.intermediate_size)
    return lambda: torch.autograd.grad(mixer(x), inputs, dout)


def _reader(job: _Job, model: Any) -> Callable[[], object]:
    tokens = torch.randint(1024, (job.batch, job.length), device=model.device)
    if job.phase == "prefill":
        return partial(model, tokens, use_cache=True)
    weights = list(model.parameters())
    return lambda: torch.autograd.grad(model(tokens, use_cache=False)[0].square().mean(), weights, allow_unused=True)


def _decoder(job: _Job, model: Any) -> Callable[[], object]:
    config, device = model.config, model.device
    cache = transformers.DynamicCache(config=config)
    options: dict[str, Any] = {"cache_params" if config.model_type == "mamba2" else "past_key_values": cache}
    if job.model.startswith("deepseek"):
        for layer in range(_LAYERS):
            shapes = [(job.batch, 1, job.length, width) for width in (config.kv_lora_rank, config.qk_rope_head_dim)]
            latent, rope = (torch.randn(shape, dtype=model.dtype, device=device) for shape in shapes)
            cache.update(latent, rope, layer)
    else:  # One request's states serve for all: the stock scan would run out of memory.
        model(torch.randint(1024, (1, job.length), device=device), use_cache=True, **options)
        cache.reorder_cache(torch.zeros(job.batch, dtype=torch.long, device=device))
    tokens = torch.randint(1024, (job.batch, 1), device=device)
    starts = torch.arange(job.batch, device=device)[:, None] * (job.length // (2 * job.batch))

    # Each step starts from the same keys, because cuDNN's attention makes a new plan for every length that it meets.
    prompts = [(x, x.keys, x.values) for x in cache.layers if getattr(x, "keys", None) is not None]

    def step() -> object:
        for attention, keys, values in prompts:
            attention.keys, attention.values = keys, values
        if job.phase == "padded-decode":
            options["attention_mask"] = torch.arange(cache.get_seq_length() + 1, device=device) >= starts
        return model(tokens, use_cache=True, **options)

    return step
