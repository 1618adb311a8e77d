"""The `tegula` command."""

import json
import re
import subprocess
import sys

import pytest
import torch

import tegula
from tegula import _demo, bench
from tegula._cli import main


def test_info_names_the_build_and_every_kernel(tmp_path):
    text = subprocess.check_output([sys.executable, "-m", "tegula", "info"], cwd=tmp_path, text=True)
    assert f"tegula {tegula.__version__}" in text
    for kernel in tegula.kernels():
        assert re.search(rf"{kernel.operation} +{kernel.device} .*\b{kernel.name}\b", text)


def test_demo_reports_both_jobs(device, capsys):
    assert main(["demo", "--device", device]) == 0
    errors = re.findall(r"(\S+e-\d+) +\S+ ms +\d+%", capsys.readouterr().out)
    assert len(errors) == 2
    assert all(1e-3 < float(error) < 4e-3 for error in errors)  # Rounding to bf16 alone costs 1.7e-3.


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    job = _demo.JOBS["cpu"][0]._replace(reference=lambda *_: torch.tensor(torch.nan))
    monkeypatch.setitem(_demo.JOBS, "cpu", [job])
    assert main(["demo", "--device", "cpu"]) == 1
    assert "the error must be at most" in capsys.readouterr().err


def test_demo_has_its_gpu_rows():
    assert {job.row for job in _demo.JOBS["cuda"]} <= {row.name for row in bench.rows("cuda")}


def test_bench_prints_json_apart_from_its_progress(capsys):
    name = _demo.JOBS["cpu"][0].row
    assert main(["bench", name, "--device", "cpu", "--json"]) == 0
    printed = capsys.readouterr()
    row = json.loads(printed.out)["rows"][0]
    assert (row["name"], list(row["peers_us"]), row["errors"]) == (name, ["PyTorch fp32", "PyTorch bf16"], {})
    assert name in printed.err


def test_bench_draws_us_the_peers_and_the_floor(tmp_path):
    pytest.importorskip("matplotlib")
    name, chart = _demo.JOBS["cpu"][0].row, tmp_path / "chart.svg"
    assert main(["bench", name, "--device", "cpu", "--plot", str(chart)]) == 0
    assert {name, "tegula", "PyTorch bf16", "floor"} <= set(re.findall("<!-- (.*) -->", chart.read_text()))


def test_bench_refuses_a_chart_that_it_cannot_write_before_it_runs(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--plot", "mla"])
    assert "must be a .png, .svg or .pdf file" in capsys.readouterr().err


def test_a_sweep_is_seeded_and_ranked_by_time_over_floor(capsys):
    names = [row.name for row in bench.sweep("cpu", 10, 3, ["c++"])]
    assert names == [row.name for row in bench.sweep("cpu", 20, 3, ["c++"])][:10]
    assert names != [row.name for row in bench.sweep("cpu", 10, 4, ["c++"])]
    assert main(["bench", "--sweep", "10", "--seed", "3", "--interface", "c++", "--device", "cpu", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {row["name"] for row in rows} == set(names)
    gaps = [row["us"] / row["floor_us"] for row in rows]
    assert gaps == sorted(gaps, reverse=True)


def test_every_operation_is_swept_through_every_interface():
    found = {(row.name.partition("/")[0], row.name.rpartition(" ")[2]) for row in bench.sweep("cuda", 300)}
    operations = {row.name.partition("/")[0] for row in bench.rows("cuda")}
    assert found == {(name, f"({way})") for name in operations for way in bench.INTERFACES} - {("layout", "(compat)")}


def test_bench_fails_on_an_unknown_kernel(capsys):
    assert main(["bench", _demo.JOBS["cpu"][0].row, "--device", "cpu", "--no-peers", "--kernel", "nope"]) == 1
    assert "found 'nope'" in capsys.readouterr().out


def test_bench_lists_rows_and_refuses_to_run_none(capsys):
    assert main(["bench", "--list", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.splitlines() == [row.name for row in bench.rows("cpu")]
    assert main(["bench", "no such row"]) == 2
    assert "no row matches" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cuda:99", "tpu"])
def test_an_absent_device_is_refused(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--device", device])
    assert f"here, found '{device}'" in capsys.readouterr().err
