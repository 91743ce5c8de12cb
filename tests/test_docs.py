"""The Python examples in the manual run, and its relative links resolve."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from echo_lightning import workflows

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


EXAMPLE_PAGES = [page for page in PAGES if list_code_blocks(page, "python")]


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_python_examples_run(
    page, trained_run_directory, phantoms, get_demo_args, tmp_path, monkeypatch
):
    """A page's blocks share one namespace, and run beside a `RUN` and an `export` directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_run_directory, "RUN")
    Path("export").mkdir()
    shutil.copy(min((phantoms["echonet-dynamic"] / "Videos").iterdir()), "export")
    train = workflows.train

    def train_tiny_model(experiment, *arguments):
        return train(*get_demo_args(*experiment.split("/")), *arguments)

    monkeypatch.setattr(workflows, "train", train_tiny_model)
    namespace = {"__name__": "example"}
    for block in list_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}


def test_example_model_trains_and_analyzes_from_its_own_package(phantoms, tmp_path, monkeypatch):
    page = ROOT / "docs" / "extending.md"
    (source,) = list_code_blocks(page, "python")
    (config,) = list_code_blocks(page, "yaml")
    (tmp_path / "example_lab.py").write_text(source)
    (tmp_path / "tiny.yaml").write_text(config.replace("echo_lightning.papers.tiny", "example_lab"))
    monkeypatch.syspath_prepend(tmp_path)
    root = phantoms["echonet-dynamic"]

    run_directory = workflows.train(tmp_path / "tiny.yaml", "--data.root", root, "--out", tmp_path)
    output_directory = workflows.analyze(
        run_directory / "checkpoints" / "best.ckpt",
        min((root / "Videos").iterdir()),
        out=tmp_path / "results",
        flags=["--model", "example_lab.Tiny"],
    )
    del sys.modules["example_lab"]
    assert ",ok," in (output_directory / "results.csv").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link
