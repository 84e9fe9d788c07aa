import copy
import os
import re
import tempfile

import flyback
import pytest
import torch

from .harness import support

os.environ.setdefault("FLYBACK_CACHE_DIR", os.path.join(tempfile.gettempdir(), "flyback-tests"))
torch.backends.cudnn.allow_tf32 = False
torch.set_num_threads(2)


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="test real models, not small ones")
    parser.addoption("--all-cases", action="store_true", help="run all of tests/cases")
    parser.addoption("--cpu-level", help="compile for this level, where a test names none")


def pytest_configure(config):
    support.DEFAULT_OPTIONS["arch"] = config.getoption("--cpu-level")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Kernels for a level that this processor lacks are compiled, but cannot run."""
    try:
        return (yield)
    except Exception as error:
        if found := re.search(r"is for \w+, but this processor lacks [\w, ]+", str(error)):
            pytest.skip(f"compiled only: it {found[0]}")
        raise


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["compile", "export"])
def route(request, tmp_path):
    """Compiles a model for these example arguments, by each route."""
    if request.param == "compile":
        return lambda model, *args: support.compiled(model)
    return lambda model, *args: support.exported(model, copy.deepcopy(args), tmp_path)


@pytest.fixture(autouse=True)
def fresh_start(request):
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # Quantizing with torchao lowers it.
    with torch.no_grad():
        yield
    flyback.synchronize()  # Or a kernel's error would fail the next test.
