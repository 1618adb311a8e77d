"""Context parallelism. distributed_ranks.py holds what each rank checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tegula import distributed


def run_ranks(backend, ranks):
    script = Path(__file__).with_name("distributed_ranks.py")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, script, backend, str(ranks)], env=os.environ | loopback, check=True)


def test_four_gloo_ranks_and_two_pairs_of_them_match_one_device():
    run_ranks("gloo", 4)


@pytest.mark.gpu
def test_nccl_ranks_match_one_device():
    run_ranks("nccl", min(torch.cuda.device_count(), 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_starts": torch.zeros(2)}, "query_starts must be left out"),
        ({"mask": torch.ones(1, 2, 3, dtype=torch.bool)}, r"mask must be \[1, 2, 2\] booleans"),
        ({"interleave": 0}, "interleave must be positive, found 0"),
    ],
)
def test_decode_refuses_before_it_communicates(options, message):
    with pytest.raises(ValueError, match=message):
        distributed.mla_decode(torch.zeros(1, 2, 4, 8), torch.zeros(1, 4, 1, 8), torch.ones(1).int(), **options)


def test_the_scan_refuses_packed_tokens_without_a_batch_axis():
    with pytest.raises(ValueError, match=r"x must have shape \[batch, length, heads, head_dim\]"):
        distributed.ssd_scan(*torch.zeros(5, 3, 2, 8))
