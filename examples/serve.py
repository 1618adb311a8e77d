"""Continuous batching over a paged latent cache, for a small model with random weights.

Each step takes a fixed number of tokens: one for each request that decodes, and pieces of prompts in the room that is
left. No tensor changes its shape or its address, so on a GPU one CUDA graph serves every step.
"""

import argparse
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

import tegula

VOCABULARY, HIDDEN, LAYERS, HEADS, LATENT, WIDTH = 1000, 256, 2, 16, 512, 576
PAGES, PAGE_SIZE, MOST_PAGES = 24, 64, 6
SEATS, STEP_TOKENS = 8, 64


@dataclass
class Request:
    tokens: list[int]
    """The prompt, and then what has been generated."""
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Step:
    """The inputs of one step. An empty seat has no queries and no keys, and a spare token has the slot -1."""

    def __init__(self, device: torch.device) -> None:
        sizes = [3 * STEP_TOKENS, SEATS + 1, SEATS, SEATS * MOST_PAGES]
        self.packed = torch.zeros(sum(sizes), dtype=torch.int32, device=device)  # One copy brings them all.
        by_token, self.query_starts, self.lengths, table = self.packed.split(sizes)
        self.tokens, self.positions, self.slots = by_token.view(3, STEP_TOKENS)
        self.page_table = table.view(SEATS, MOST_PAGES)

    def fill(self, work: Sequence[tuple[Request, int]]) -> None:
        """Seat each request with so many of its uncached tokens."""
        self.packed.zero_()
        self.slots.fill_(-1)
        end = 0
        for seat, (request, count) in enumerate(work):
            start, end = end, end + count
            positions, pages = torch.arange(request.cached, request.cached + count), torch.tensor(request.pages)
            self.tokens[start:end] = torch.tensor(request.tokens[request.cached :][:count])
            self.positions[start:end] = positions
            self.slots[start:end] = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            self.query_starts[seat + 1 :] = end
            self.lengths[seat] = request.cached + count
            self.page_table[seat, : len(pages)] = pages


class Model(nn.Module):
    """Layers of latent attention alone, with their weights already absorbed."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, HIDDEN), nn.Embedding(MOST_PAGES * PAGE_SIZE, HIDDEN)
        self.inputs = nn.ModuleList(nn.Linear(HIDDEN, (HEADS + 1) * WIDTH) for _ in range(LAYERS))
        self.outputs = nn.ModuleList(nn.Linear(HEADS * LATENT, HIDDEN) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, step: Step, caches: Sequence[tegula.MlaCache]) -> Tensor:
        """Return the logits after each seat's last token."""
        x = self.words(step.tokens) + self.places(step.positions)
        for into, back, cache in zip(self.inputs, self.outputs, caches, strict=True):
            q, rows = into(rms_norm(x, [HIDDEN])).view(STEP_TOKENS, HEADS + 1, WIDTH).split([HEADS, 1], dim=1)
            cache.write(rows, None, step.slots)
            out, _ = tegula.mla_decode(
                q, cache, step.lengths, step.page_table, query_starts=step.query_starts, value_width=LATENT, causal=True
            )
            x = x + back(out.flatten(1))
        logits: Tensor = self.head(x[step.query_starts[1:] - 1])
        return logits


def captured(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    run()  # cuBLAS sets itself up in its first call, which a capture forbids.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def share_out(running: Sequence[Request]) -> list[tuple[Request, int]]:
    """Give every request one token, and the oldest prompts the rest."""
    work, spare = [], STEP_TOKENS - len(running)
    for request in running:
        extra = min(len(request.tokens) - request.cached - 1, spare)
        work.append((request, 1 + extra))
        spare -= extra
    return work


@torch.no_grad()
def serve(model: Model, requests: Sequence[Request], device: torch.device) -> int:
    """Extend each request's tokens to its final length, and return the number of steps."""
    caches = [tegula.MlaCache.zeros(PAGES, PAGE_SIZE, device=device) for _ in range(LAYERS)]
    staged, step = Step(torch.device("cpu")), Step(device)

    def choose() -> Tensor:
        return model.forward(step, caches).argmax(-1)

    run = captured(choose) if device.type == "cuda" else choose
    waiting, free_pages, steps = deque(requests), list(range(PAGES)), 0
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < SEATS and len(free_pages) * PAGE_SIZE >= waiting[0].final_length:
            request = waiting.popleft()
            request.pages = [free_pages.pop() for _ in range(0, request.final_length, PAGE_SIZE)]
            running.append(request)

        work = share_out(running)
        staged.fill(work)
        step.packed.copy_(staged.packed)
        for (request, count), token in zip(work, run().tolist(), strict=False):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(token)
            if len(request.tokens) == request.final_length:
                free_pages += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]
        steps += 1
    return steps


def random_request() -> Request:
    prompt, answer = int(torch.randint(1, 300, ())), int(torch.randint(1, 40, ()))
    return Request(torch.randint(VOCABULARY, (prompt,)).tolist(), prompt + answer)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    requests = [random_request() for _ in range(options.requests)]
    read = sum(len(request.tokens) for request in requests)
    model = Model().to(options.device, torch.bfloat16)
    start = time.perf_counter()
    steps = serve(model, requests, options.device)
    written = sum(len(request.tokens) for request in requests) - read
    seconds = time.perf_counter() - start
    print(f"{len(requests)} requests: read {read} tokens and wrote {written} in {steps} steps and {seconds:.2f} s")


if __name__ == "__main__":
    main()
