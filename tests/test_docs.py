import re
import runpy

import numpy as np
import pytest
from packaging.version import Version

import bridges as br
from tests import native
from tests.native import ON_HOST, ROOT, need

PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name.removesuffix(".md"))
def test_the_code_on_a_page_runs(page):
    need("tensorflow")
    br.seed(0)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {"__name__": "page"})


def test_the_api_reference_is_current_and_has_every_public_name():
    for framework in ("torch", "tensorflow", "jax", "paddle", "thinc"):
        need(framework)
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert set(br.__all__) <= set(" ".join(reference["SECTIONS"].values()).split())
    assert (ROOT / "docs/api.md").read_text() == reference["page"](), "run `make docs`"


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)[)#]", re.sub(r"(?s)```.*?```", "", page.read_text())):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_table_of_what_shares_is_true():
    def aligned(dtype="float32"):
        return native.make("numpy", np.ones((4, 6), dtype))

    sources = {
        "Contiguous": aligned(),
        "Not aligned": aligned()[1:],
        "Transposed": aligned().T,
        "Stepped": aligned()[::2],
        "Expanded": need("torch").ones(1, 6).expand(4, 6),
        "Reversed": aligned()[::-1],
        "Read-only": np.broadcast_to(aligned(), (4, 6)),
        "Big-endian": aligned(">f4"),
        "Lazily": need("torch").ones(4, dtype=need("torch").complex64).conj(),
        "TensorFlow": need("tensorflow").constant(1.0),
        "Variable": need("tensorflow").Variable(aligned()),
        "64-bit": aligned("int64"),
        "bfloat16": aligned("bfloat16"),
        "float8": aligned("float8_e4m3fn"),
    }
    lines = (ROOT / "docs/arrays.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "| share |" in line]
    for (start, x), (label, *cells) in zip(sources.items(), rows, strict=True):
        assert label.startswith(start)
        shares = [native.address(br.convert(x, target)) == native.address(x) for target in ON_HOST]
        if start == "Transposed" and Version(need("jax").__version__) < Version("0.8"):
            cells[ON_HOST.index("jax")] = "copy"  # The text under the table says so.
        assert shares == [cell == "share" for cell in cells], label
