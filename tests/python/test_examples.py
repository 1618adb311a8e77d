"""The examples of generating, serving and training."""

import re
import runpy
import types
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from patch_cases import VOCABULARY, build
from torch.nn.functional import rms_norm


def example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    if not path.exists():
        pytest.skip("needs the checkout")
    return types.SimpleNamespace(**runpy.run_path(str(path)))


def test_generate_writes_the_stock_text(device, tmp_path, capsys):
    build("granitemoehybrid").save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)

    example("generate").main([str(tmp_path), "--prompt", "w5 w6 w7", "--tokens", "6", "--device", device])
    printed = capsys.readouterr().out
    stock, ours = (text.split() for text in re.findall("tokens/s: (.*)", printed))
    assert "runs the fused mixer" in printed
    assert len(ours) == 9
    assert ours == stock or device == "cuda"  # In bfloat16, random weights leave near ties.


@torch.no_grad()
def test_serve_picks_the_tokens_that_each_request_would_get_alone(device):
    serve = example("serve")
    model = serve.Model().to(device, torch.bfloat16)
    for into, back in zip(model.inputs, model.outputs, strict=True):  # So that attention decides the tokens.
        into.weight *= 3
        back.weight *= 8
    requests = [serve.random_request() for _ in range(10)]
    prompts = [len(request.tokens) for request in requests]
    serve.serve(model, requests, torch.device(device))
    assert sum(len(request.pages) for request in requests) > serve.PAGES

    model.float()
    for request, prompt in zip(requests, prompts, strict=True):
        tokens = torch.tensor(request.tokens, device=device)
        x = model.words(tokens) + model.places.weight[: len(tokens)]
        for into, back in zip(model.inputs, model.outputs, strict=True):
            rows = into(rms_norm(x, [serve.HIDDEN])).view(len(x), -1, serve.WIDTH).transpose(0, 1)
            q, keys = rows[:-1], rows[-1:]
            out = torch.nn.functional.scaled_dot_product_attention(q, keys, keys[..., : serve.LATENT], is_causal=True)
            x = x + back(out.transpose(0, 1).flatten(1))
        logits = model.head(x[prompt - 1 : -1])
        shortfall = logits.amax(-1) - logits.gather(1, tokens[prompt:, None])[:, 0]
        assert len(tokens) == request.final_length
        assert shortfall.max() < 0.3 * logits.std()


def test_serve_runs_as_it_stands(capsys):
    example("serve").main(["--requests", "2"])
    assert capsys.readouterr().out.startswith("2 requests: read")


def test_train_learns_and_follows_plain_pytorch(device, tmp_path, capsys):
    plot = tmp_path / "loss.png"
    losses = example("train").main(["--steps", "20", "--device", device, "--plot", str(plot)])
    ours, plain = losses["tegula"], losses["plain PyTorch"]
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(plain, abs=1e-3 if device == "cpu" else 3e-2)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "20/20" in capsys.readouterr().err
