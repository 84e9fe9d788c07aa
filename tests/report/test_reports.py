"""`explain`, `bench` and `diff`, from the command line and from Python."""

import html
import json
import re
import shutil
import subprocess

import flyback
import pytest
import torch
from flyback._export import write_package
from flyback._options import Options
from safetensors.torch import save_file
from torch import nn

from workloads import llama
from workloads.linears import Int8ActInt4Weight, Int8WeightOnly, plain

from ..harness.support import command, compiled

BF16 = torch.bfloat16
ON_HOPPER = {"device": "cuda", "arch": "sm_90"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64, dtype=BF16)
        self.up = nn.Linear(64, 256, dtype=BF16)
        self.down = nn.Linear(256, 64, dtype=BF16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Deep(nn.Module):
    def __init__(self, depth=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)


ROWS = (torch.ones(48, 64, dtype=BF16),)
TOKEN = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([3])


def exported(model, args, path, **how):
    flyback.export(model, args, path, **{"tune": False} | how)
    return path


def with_int8_layer():
    model = Deep()
    model.blocks[1].up = Int8WeightOnly(64, 256)
    return model


def drawn(page):
    """The page's markup after its script has run."""
    browser = shutil.which("chromium") or pytest.skip("needs Chromium")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={page.parent / 'browser'}", "--dump-dom", page.as_uri()]
    done = subprocess.run([browser, *flags], capture_output=True, text=True, check=True)
    return done.stdout.rpartition("</script>")[2]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return exported(Deep(), ROWS, tmp_path_factory.mktemp("deep") / "deep.fly")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    model = llama.Llama(llama.Shape(512, 4, 2, 64, 512, 32, 64, 32), plain)
    return exported(model, TOKEN, tmp_path_factory.mktemp("decoder") / "decoder.fly", **ON_HOPPER)


def test_two_compilations_are_the_same(deep, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))
    again = exported(Deep(), ROWS, tmp_path / "again.fly")
    assert again.read_bytes() == deep.read_bytes()
    assert command("diff", deep, again).returncode == 0


@pytest.mark.parametrize("how", [{}, ON_HOPPER], ids=["cpu", "sm_90"])
def test_diff_names_only_the_changed_module(how, tmp_path):
    before = exported(Deep(), ROWS, tmp_path / "a.fly", **how)
    done = command("diff", before, exported(with_int8_layer(), ROWS, tmp_path / "b.fly", **how))
    assert done.returncode == 1
    assert set(re.findall(r"blocks\.[\w.{},-]+", done.stdout)) == {"blocks.1.up"}
    assert len(done.stdout.splitlines()) < 30
    assert re.search(r"dtypes .* => .*i8.*; bytes .* => ", done.stdout)
    assert re.search(r"Memory: weights .* => ", done.stdout)


def test_other_weights_are_only_that(deep, tmp_path):
    model = Deep()
    model.blocks[3].down.weight[0, 0] += 1
    done = command("diff", deep, exported(model, ROWS, tmp_path / "b.fly"))
    assert done.returncode == 1
    first, second = done.stdout.splitlines()
    assert first == "The structure is the same. Only weights differ."
    assert second.endswith(": blocks.3.down.weight")


def test_other_tuning_choices_are_only_that(tmp_path):
    paths = tmp_path / "a.fly", tmp_path / "b.fly"
    for choice, path in enumerate(paths):
        options = Options(arch="sm_90", choose=lambda _, choice=choice: choice)
        write_package(Deep(2), {"forward": flyback.Example(ROWS)}, "cuda", options, str(path))
    done = command("diff", *paths)
    assert done.returncode == 1
    assert done.stdout.startswith("The structure is the same. Only tuning choices differ.")
    assert re.search(r"in blocks.\{0,1\}.up\n +tile .+ => ", done.stdout)


def test_diff_sees_an_added_layer_and_other_inputs(deep, tmp_path):
    found = command("diff", deep, exported(Deep(9), ROWS, tmp_path / "b.fly")).stdout
    assert "Added modules: blocks.8" in found
    found = command("diff", deep, exported(Deep(), (ROWS[0][:40],), tmp_path / "c.fly")).stdout
    assert "Inputs: x: bf16[48, 64] => x: bf16[40, 64]" in found


def test_32_layers_fit_one_screen(decoder):
    lines = command("explain", decoder).stdout.splitlines()
    assert len(lines) <= 50
    assert any("blocks.{0-31}.attention.out" in line for line in lines)


def test_constants_that_layers_share_name_no_other_layer():
    layers = nn.Sequential(*(Int8ActInt4Weight(64, 64, 32) for _ in range(3)))
    report = flyback.explain(compiled(layers, freeze=True), ROWS[0][:1]).json()
    assert [k["modules"] for k in report["kernels"] if k["flops"]] == [["0"], ["1"], ["2"]]
    assert report["costs"] == []


def test_json_describes_each_kernel(deep):
    kernels = json.loads(command("explain", deep, "--json").stdout)["kernels"]
    (up,) = (kernel for kernel in kernels if kernel["module"] == "blocks.5.up")
    assert {"aten.linear.default", "aten.relu.default"} <= set(up["source_ops"])
    assert up["flops"] == 2 * 48 * 256 * 64
    assert up["bytes"] == sum(buffer["bytes"] for buffer in up["reads"] + up["writes"])
    assert up["bytes"] >= 2 * (48 * 64 + 256 * 64 + 48 * 256)
    assert up["line"].startswith("test_reports.py:")
    assert up["name"].startswith("fly_linear_relu")
    assert up["tile"]
    assert all(kernel["not_fused_because"] for kernel in kernels[1:])


def test_written_code_compiles(deep, tmp_path):
    assert command("explain", deep, "--code", tmp_path).returncode == 0
    (source,) = tmp_path.glob("*linear_relu*.cpp")
    assert "self.down(self.up(self.norm(x)).relu())" in source.read_text()
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", "-w", "-I", tmp_path, source], check=True)


@pytest.mark.filterwarnings("ignore:Flyback")
def test_explain_points_out_what_costs_speed():
    @torch.library.custom_op("reports::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    weight = torch.randint(-8, 8, (64, 64), dtype=torch.int8)
    fast = compiled(lambda x: double(x @ weight.to(BF16).exp().T) + 1, fallback=True)
    report = str(flyback.explain(fast, *ROWS))
    assert re.search("a fallback to eager PyTorch: .*reports.double", report)
    assert "a quantized GEMM was not recognised" in report
    assert "synchronisation" in str(flyback.explain(compiled(torch.nonzero), *ROWS))


def test_explain_points_out_a_call_that_outgrows_the_first():
    fast, large = compiled(lambda x: x.softmax(1), dynamic=True), torch.randn(3000, 200)
    fast(large[:5, :7].clone())
    assert not flyback.explain(fast, large[:9, :20].clone()).json()["costs"]
    assert "far larger than the example" in str(flyback.explain(fast, large))


def test_explain_of_a_compiled_model_matches_the_file(deep, device):
    fast = compiled(Deep().to(device), freeze=True)
    report = flyback.explain(fast, ROWS[0].to(device)).json()
    of_file = json.loads(command("explain", deep, "--json").stdout)
    assert (report["title"], report["flops"], report["costs"]) == ("Deep", of_file["flops"], [])
    assert "blocks.7.down" in [kernel["module"] for kernel in report["kernels"]]


def test_bench_times_each_kernel(device, tmp_path):
    path = exported(Deep(2), ROWS, tmp_path / "model.fly", device=device)
    report = json.loads(command("bench", path, "--json", "--seconds", 0).stdout)
    assert 0 < report["latency"]["median"] <= report["latency"]["p99"]
    assert "made up" in report["notes"][0]
    limits = report["roofline"]
    for kernel in report["kernels"]:
        least = max(
            kernel["bytes"] / limits["bytes_per_second"],
            kernel["flops"] / limits["flops_per_second"]["bfloat16"],
        )
        assert kernel["roofline_share"] == pytest.approx(least / kernel["seconds"])
    text = str(flyback.bench(flyback.load(path), ROWS[0].to(device)))
    assert re.search(
        r"median .* p99 .*\d% .* fly_linear_add\w+ +blocks.\{0,1\}.down", text, re.DOTALL
    )


def test_bench_says_which_inputs_it_needs(tmp_path):
    args = torch.ones(4, 8), torch.tensor([101])
    path = exported(lambda table, row: table[row - 100], args, tmp_path / "model.fly")
    done = command("bench", path, "--seconds", 0)
    assert done.returncode == 2
    assert re.search(r"out of range.*table: f32\[4, 8\], row: i64\[1\]", done.stderr)
    save_file({"table": args[0], "row": args[1]}, tmp_path / "in.safetensors")
    done = command("bench", path, "--seconds", 0, "--input", tmp_path / "in.safetensors")
    assert "median" in done.stdout


def test_the_profiler_names_the_kernels(device):
    fast, x = compiled(Deep(1).to(device)), ROWS[0].to(device)
    want = fast(x)
    with torch.profiler.profile() as profile:
        assert torch.equal(fast(x), want)
    assert any(re.match(r"fly_.*linear_relu_48x256x64", event.name) for event in profile.events())


@pytest.mark.parametrize("words", [["explain"], ["bench"], ["diff", __file__]])
def test_bad_files_are_errors(words, deep):
    done = command(*words, __file__)
    assert (done.returncode, done.stdout) == (2, "")
    assert "would replace an input" in command(*words, deep, "--html", deep).stderr


def test_the_page_draws_every_launch(decoder, tmp_path):
    page = tmp_path / "page.html"
    report = json.loads(command("explain", decoder, "--json", "--html", page).stdout)
    markup = drawn(page)
    charts = dict(re.findall(r'aria-label="(\w+)">(.*?)</svg>', markup, re.DOTALL))
    assert charts["timeline"].count("<rect") == len(report["kernels"])
    assert charts["arena"].count("<rect") == len(report["arena"])
    assert "<circle" in charts["roofline"]
    assert "NaN" not in "".join(charts.values())
    assert "llama.py:" in markup or "linears.py:" in markup
    assert "namespace fly" in markup
    assert not re.search(r"\b(src|href)=", page.read_text())


def test_a_diff_page_has_both_sides_and_names_stay_text(tmp_path):
    name = "<img src=x onerror=alert(1)></script><b>"

    def named(inner):
        model = nn.Sequential()
        model.add_module(name, inner)
        return model

    before = exported(named(nn.Linear(64, 256, dtype=BF16)), ROWS, tmp_path / "a.fly")
    after = exported(named(Int8WeightOnly(64, 256)), ROWS, tmp_path / "b.fly")
    assert command("diff", before, after, "--html", tmp_path / "page.html").returncode == 1
    markup = drawn(tmp_path / "page.html")
    assert markup.count('aria-label="timeline"') == 2
    assert 'class="added"' in markup and 'class="removed"' in markup
    assert html.escape(name, quote=False) in markup
    assert "<img" not in markup
