"""`tegula.patch`: a patched model gives the stock logits, gradients and tokens, and runs on our kernels."""

import copy
import pickle

import pytest
import torch
import transformers
from counted_library import counted_calls
from patch_cases import MAMBA, MLA, VOCABULARY, build, logits, patched_copy, worst_error

import tegula
from tegula import bench

PIECES = [21, 1, 1, 5, 1]


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def batch(device, padded):
    """Rows that are whole, padded on the left, and padded within two pieces."""
    tokens = torch.randint(1, VOCABULARY, (3, sum(PIECES)), device=device)
    mask = torch.ones_like(tokens)
    mask[1, :9] = mask[2, 17:21] = mask[2, 23:25] = 0
    return tokens, mask if padded else None


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", [*MAMBA, *MLA])
@torch.no_grad()
def test_logits_of_the_prompt_and_of_cached_steps(family, padded, device):
    stock = build(family, device)
    tokens, mask = batch(device, padded)
    if family == "falcon_h1-norm":  # Its stock step takes only one row.
        tokens, mask = tokens[2:], mask[2:] if padded else None
    with counted_calls() as counts:
        expected = logits(stock, tokens, PIECES, mask)
    assert not counts
    ours = patched_copy(stock)
    assert worst_error(logits(ours, tokens, PIECES, mask), expected) < 1e-4

    # In bfloat16, we must be about as close to the float32 model as the stock code is.
    with counted_calls() as counts:
        found = logits(ours.bfloat16(), tokens, PIECES, mask)
    assert (found - expected).norm() < 1.5 * (logits(stock.bfloat16(), tokens, PIECES, mask) - expected).norm()
    layers = len(tegula.patch(ours).patched)
    if family in MLA:
        assert counts == {"mla_decode": 4 * layers}
    else:
        assert counts["run_mamba2_mixer_step"] == 3 * layers
        assert counts["run_ssd_scan" if padded else "run_mamba2_mixer"] == 2 * layers


def gradients(model, tokens, mask, **options):
    loss = model(tokens, attention_mask=mask, labels=tokens, **options).loss
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        assert (found[name] - expected[name]).norm() <= tolerance * expected[name].norm(), name


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", MAMBA)
def test_gradients(family, padded, device):
    stock = build(family, device).train()
    tokens, mask = batch(device, padded)
    expected = gradients(stock, tokens, mask, use_cache=False)
    ours = patched_copy(stock)
    for use_cache in (False, True):
        with counted_calls() as counts:
            assert_near(gradients(ours, tokens, mask, use_cache=use_cache), expected, 1e-3)
        assert counts["run_ssd_scan_backward" if padded else "run_mamba2_mixer_backward"]


def test_training_under_checkpoints_and_autocast(device):
    stock = build("mamba2", device).train()
    tokens, mask = batch(device, padded=False)
    expected = gradients(stock, tokens, mask, use_cache=False)
    ours = patched_copy(stock)
    ours.gradient_checkpointing_enable()
    assert_near(gradients(ours, tokens, mask, use_cache=False), expected, 1e-3)
    with torch.autocast(device, torch.bfloat16):
        assert_near(gradients(ours, tokens, mask, use_cache=False), expected, 0.1)


@pytest.mark.parametrize("family", ["mamba2", "deepseek_v3"])
def test_gradients_flow_through_cached_steps(family):
    stock = build(family)
    tokens, _ = batch("cpu", padded=False)

    def through(model, pieces):
        logits(model, tokens, pieces).square().sum().backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    assert_near(through(patched_copy(stock), PIECES), through(stock, [sum(PIECES)]), 1e-3)


def test_packed_sequences_are_kept_apart():
    ours = patched_copy(build("bamba"))
    mixer, hidden = ours.model.layers[0].mamba, torch.randn(1, 12, 64)
    found = mixer(hidden, seq_idx=torch.tensor([[0] * 5 + [1] * 7]).int())
    torch.testing.assert_close(found, torch.cat([mixer(part) for part in hidden.split([5, 7], dim=1)], dim=1))


@pytest.mark.parametrize("family", ["mamba2", "granitemoehybrid", "deepseek_v3"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generate(family, options):
    stock = build(family)
    tokens, mask = (x[:2, :12] for x in batch("cpu", padded=True))
    found, expected = (
        model.generate(tokens, attention_mask=mask, max_new_tokens=5, **options)
        for model in (patched_copy(stock), stock)
    )
    assert torch.equal(found, expected)


@torch.no_grad()
def test_eager_attention_still_gives_its_weights():
    stock = build("deepseek_v3", attn_implementation="eager")
    ours, (tokens, mask) = patched_copy(stock), batch("cpu", padded=True)
    assert worst_error(logits(ours, tokens, PIECES, mask), logits(stock, tokens, PIECES, mask)) < 1e-4
    found, expected = (
        model(tokens[:, -1:], past_key_values=model(tokens).past_key_values, output_attentions=True).attentions
        for model in (ours, stock)
    )
    assert len(found) == 2
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("family", ["mamba2", "youtu"])
@torch.no_grad()
def test_a_patched_model_compiles_whole(family):
    ours = patched_copy(build(family, dtype=torch.bfloat16))
    tokens, _ = batch("cpu", padded=False)

    def run(model):
        cache = transformers.StaticCache(ours.config, max_cache_len=32)
        return logits(model, tokens[:, :22], [21, 1], cache=cache)

    with counted_calls() as counts:
        expected = run(ours)
    assert counts
    assert torch.equal(run(torch.compile(ours, fullgraph=True, backend="aot_eager")), expected)


@pytest.mark.parametrize("family", ["zamba2", "deepseek_v3"])
@torch.no_grad()
def test_a_patched_model_can_be_copied_and_saved(family, tmp_path):
    stock = build(family, dtype=torch.bfloat16)
    ours, (tokens, _) = patched_copy(stock), batch("cpu", padded=False)
    expected = logits(ours, tokens, PIECES)
    ours.save_pretrained(tmp_path)
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(patched_copy(stock)))]
    copies.append(patched_copy(type(ours).from_pretrained(tmp_path).bfloat16()))
    for weight in ours.parameters():
        weight.zero_()
    assert all(torch.equal(logits(twin, tokens, PIECES), expected) for twin in copies)


def test_the_report_names_what_was_left_alone_and_why():
    mamba1 = transformers.MambaModel(transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1))
    models = torch.nn.ModuleDict({"one": mamba1, "two": build("mamba2").backbone, "mla": build("youtu").model})
    attention = models["mla"].layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    assert str(tegula.patch(models)).splitlines() == [
        "patched two.layers.0.mixer and 1 more: Mamba2Mixer runs the fused mixer",
        "patched mla.layers.0.self_attn: YoutuAttention decodes on the latent cache, with absorbed weights",
        "skipped one.layers.0.mixer: tegula does not know transformers.models.mamba.modeling_mamba.MambaMixer",
        "skipped mla.layers.1.self_attn: kv_b_proj is wrapped, hooked, quantized, sharded or offloaded",
    ]
    assert str(tegula.patch(torch.nn.Linear(1, 1))).startswith("patched nothing")
    with pytest.raises(ValueError, match=r"model must be a torch\.nn\.Module, found str"):
        tegula.patch("a name")


@pytest.mark.parametrize(("family", "layer"), [("mamba2", "norm"), ("youtu", "kv_b_proj")])
@torch.no_grad()
def test_a_layer_that_is_hooked_later_is_still_called(family, layer):
    stock = build(family)
    ours, (tokens, _) = patched_copy(stock), batch("cpu", padded=False)
    for model in (ours, stock):
        for name, module in model.named_modules():
            if name.endswith((f"mixer.{layer}", f"self_attn.{layer}")):
                module.register_forward_hook(lambda _module, _inputs, out: out / 2)
    assert torch.equal(logits(ours, tokens, PIECES), logits(stock, tokens, PIECES))


def test_every_kind_of_model_row_runs(monkeypatch):
    from tegula.bench import _models

    small = {"mamba2-130m": "mamba2", "deepseek-v2-lite": "deepseek_v2"}
    for name, family in small.items():
        monkeypatch.setitem(_models.CONFIGS, name, {"model_type": family, "hidden_size": 64, **(MAMBA | MLA)[family]})
    jobs = [job._replace(batch=2, length=8) for job in _models._GPU_JOBS[-1:] + _models._CPU_JOBS]
    monkeypatch.setattr(_models, "_CPU_JOBS", jobs)
    for row in bench.rows("cpu", models=True):
        model = row.inputs()
        for prepare, is_ours in ((row.prepare, True), (row.peers["transformers"], False)):
            call = prepare(model)
            with counted_calls() as counts:
                call(), call()
            assert bool(counts) == is_ours
