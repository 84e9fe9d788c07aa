"""The manual's examples run, and print what it says."""

import os
import re
from pathlib import Path

import pytest

from ..harness.native import PREFIX, ROOT, output_of

PAGES = ["usage", "quantization", "shapes", "deployment", "troubleshooting"]


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{PREFIX}/bin:{os.environ['PATH']}")
    path = ROOT / "docs" / f"{page}.md"
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", path.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names, printed = {"__name__": __name__}, None
    for language, code in blocks:
        if language == "python":
            exec(compile(code, path, "exec"), names)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = output_of("sh", "-e", "-c", code)
        elif language == "text":
            assert printed == code
        elif language != "console":
            Path(code.split()[1]).write_text(code)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w/]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"
