"""`tegula.compat.install()`: how the stand-ins are found."""

import importlib
import importlib.metadata
import importlib.util
import sys
import types
import warnings

import pytest

from tegula import bench, compat


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    def forget_packages():
        for name in [name for name in sys.modules if name.partition(".")[0] in compat.packages()]:
            del sys.modules[name]

    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not compat._hook])
    monkeypatch.setattr(compat._hook, "names", set())
    for name in [name for name in sys.modules if name.startswith("transformers.models.")]:
        monkeypatch.delitem(sys.modules, name)
    forget_packages()
    yield
    forget_packages()


UPSTREAM = {
    "flash_mla.py": "upstream = True; get_mla_metadata = None; __version__ = '0.1'",
    "flash_mla-0.1.dist-info/METADATA": "Name: flash_mla\nVersion: 0.1",
    "mamba_ssm/__init__.py": "upstream = True; __version__ = '2.10.0'; from mamba_ssm.modules.mamba2 import scan",
    "mamba_ssm-2.10.0.dist-info/METADATA": "Name: mamba_ssm\nVersion: 2.10.0",
    "mamba_ssm/modules/mamba2.py": "from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined as scan",
    "mamba_ssm/ops/triton/ssd_combined.py": "mamba_chunk_scan_combined = ssd_selective_scan = 'upstream'",
    "causal_conv1d/__init__.py": "import causal_conv1d_cuda",
    "causal_conv1d/causal_conv1d_varlen.py": "upstream = True",
}


@pytest.fixture
def _upstream(tmp_path, monkeypatch):
    for name, text in UPSTREAM.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", ["flash_mla", "mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"])
def test_both_names_give_one_module(name):
    compat.install()
    compat.install()
    assert sys.meta_path.count(compat._hook) == 1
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
def test_only_the_named_packages_are_provided():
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


@pytest.mark.usefixtures("_upstream")
def test_an_installed_package_keeps_the_names_that_we_lack():
    compat.install()
    import mamba_ssm
    from mamba_ssm.ops.triton import selective_state_update, ssd_combined

    from tegula.compat.mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    assert mamba_ssm.upstream
    assert mamba_ssm.scan is ssd_combined.mamba_chunk_scan_combined is mamba_chunk_scan_combined
    assert ssd_combined.ssd_selective_scan == "upstream"
    assert compat.is_stand_in(selective_state_update)
    assert bench.import_peer("mamba_ssm.ops.triton.ssd_combined") is None
    assert importlib.util.find_spec("mamba_ssm.modules.no_such_module") is None


@pytest.mark.usefixtures("_upstream")
def test_the_version_is_the_later_of_the_two():
    compat.install()
    for name, version in (("mamba_ssm", "2.10.0"), ("flash_mla", "1.0.0")):
        assert importlib.import_module(name).__version__ == importlib.metadata.version(name) == version


@pytest.mark.usefixtures("_upstream")
def test_a_broken_package_costs_only_its_own_names():
    compat.install()
    import causal_conv1d
    from causal_conv1d import causal_conv1d_varlen

    assert causal_conv1d.causal_conv1d_fn.__module__.startswith("tegula.")
    assert causal_conv1d_varlen.upstream
    with pytest.raises(AttributeError, match=r"causal_conv1d\.other.*causal_conv1d_cuda"):
        _ = causal_conv1d.other


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("remote_model", {"selective_state_update": None}),
        ("transformers.models.mamba2.modeling_mamba2", {"mamba2_selective_state_update": print}),
    ],
)
def test_a_model_that_has_already_looked_is_named(name, attributes, monkeypatch):
    module = types.ModuleType(name)
    vars(module).update(attributes)
    monkeypatch.setitem(sys.modules, name, module)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.install("flash_mla")
        with pytest.warns(RuntimeWarning, match=f"too late for {name}"):
            compat.install()
        compat.install()
