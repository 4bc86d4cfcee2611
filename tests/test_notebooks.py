import gc
import multiprocessing
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbdev.test import nbdev_test

from geep_nb.reporting.claims import claims_page

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(
    path.relative_to(ROOT / "nbs").as_posix()
    for path in (ROOT / "nbs").rglob("*.ipynb")
    if not {"experiments", ".ipynb_checkpoints"} & set(path.relative_to(ROOT).parts)
)

# Each notebook gets its own process, so that none depends on another's state. The processes are forked from
# one that has already imported the slow libraries.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [
        "nbdev.test",
        "geep_nb.reporting.claims",
        "transformers.modeling_utils",
        "transformers.models.bert.modeling_bert",
        "transformers.models.auto.tokenization_auto",
        "datasets",
        "seaborn",
    ]
)


def run_nbdev_test(path):
    gc.freeze()  # Otherwise each garbage collection would traverse, and so copy, the server's memory.
    nbdev_test(path=str(path), n_workers=0)


def passes_nbdev_test(path):
    process = FORK_SERVER.Process(target=run_nbdev_test, args=[path])
    process.start()
    process.join()
    return process.exitcode == 0


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(name):
    assert passes_nbdev_test(ROOT / "nbs" / name)


def test_index_links_every_notebook():
    index = (ROOT / "nbs/index.ipynb").read_text()
    assert NOTEBOOKS
    assert [name for name in NOTEBOOKS if f"]({name})" not in index] == ["index.ipynb"]


def test_failing_notebook_is_detected(tmp_path):
    notebook = nbformat.read(ROOT / "nbs/errors.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("assert False"))
    nbformat.write(notebook, tmp_path / "failing.ipynb")
    assert not passes_nbdev_test(tmp_path / "failing.ipynb")


def read_modules(root):
    return {str(path.relative_to(root)): path.read_text() for path in (root / "geep_nb").rglob("*.py")}


def test_export_is_current(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "settings.ini", tmp_path)
    subprocess.run(["nbdev_export"], cwd=tmp_path, check=True)
    assert read_modules(tmp_path) == read_modules(ROOT)


def test_claims_page_is_current():
    assert (ROOT / "results/claims.md").read_text() == claims_page(ROOT / "results")[1]
