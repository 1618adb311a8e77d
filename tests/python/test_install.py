"""`tegula.compat.install()`: how the stand-ins are found."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest

from tegula import bench, compat


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    def forget_packages():
        for name in [name for name in sys.modules if name.partition(".")[0] in compat.packages()]:
            del sys.modules[name]

    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not compat._finder])
    monkeypatch.setattr(compat._finder, "names", set())
    forget_packages()
    yield
    forget_packages()


@pytest.fixture
def _upstream(tmp_path, monkeypatch):
    for name in ("flash_mla", "mamba_ssm"):
        (tmp_path / f"{name}.py").write_text("upstream = True")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", ["flash_mla", "mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"])
def test_both_names_give_one_module(name):
    compat.install()
    compat.install()
    assert sys.meta_path.count(compat._finder) == 1
    assert importlib.util.find_spec(name) is not None
    assert importlib.import_module(name) is importlib.import_module(f"tegula.compat.{name}")
    assert importlib.util.find_spec(name) is not None
    assert bench.import_peer(name) is None


def test_version_checks_pass():
    compat.install()
    version = importlib.import_module("mamba_ssm").__version__
    assert tuple(map(int, version.split(".")[:3])) >= (2, 0, 4)
    assert importlib.metadata.version("mamba-ssm") == importlib.metadata.version("mamba_ssm") == version
    assert importlib.metadata.version("flash_mla") == importlib.import_module("flash_mla").__version__


def test_what_a_stand_in_lacks_is_not_found():
    compat.install()
    assert importlib.util.find_spec("mamba_ssm.no_such_module") is None
    with pytest.raises(ModuleNotFoundError, match=r"mamba_ssm\.no_such_module"):
        importlib.import_module("mamba_ssm.no_such_module")


@pytest.mark.usefixtures("_upstream")
def test_only_the_named_packages_are_hidden():
    compat.install("flash_mla")
    assert compat.is_stand_in(importlib.import_module("flash_mla"))
    assert bench.import_peer("mamba_ssm").upstream


@pytest.mark.usefixtures("_upstream")
def test_installing_too_late_is_refused_and_changes_nothing():
    importlib.import_module("mamba_ssm")
    with pytest.raises(RuntimeError, match="mamba_ssm is already imported"):
        compat.install()
    assert importlib.import_module("flash_mla").upstream


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"must be one of .*flash_mla.* found 'triton'"):
        compat.install("triton")
