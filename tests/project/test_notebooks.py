"""Each notebook runs from top to bottom, on real Craftax."""

import re

import pytest

from helpers import ROOT

# For each notebook: how many pictures it draws, and some of what it prints.
EXPECTED = {
    "1_rollout": (2, r"16,384 in 32 lanes.*relabeled rows: (7|8)\d%"),
    "2_episodes": (
        7,
        r"65,536 in 32 lanes.*selected episodes.*image/gif.*obs.health.*so far"
        r".*no goal ahead.*wake_up.*is step \d+ of episode \d+.*IntSlider",
    ),
    "3_memory": (2, r"\d{3} episodes are identical.*1,\d{3},\d{3} steps take \d\d MB"),
    "4_runs": (1, r"episode_score.*seed-5"),
}


def execute(name, folder):
    """The notebook with new outputs. Its kernel talks through files in `folder`, not ports."""
    import nbformat
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    kernel = AsyncKernelManager(transport="ipc", ip=str(folder / "k"))
    client = NotebookClient(notebook, kernel, timeout=900, record_timing=False)
    return client.execute(cwd=str(folder), cleanup_kc=True)


def test_every_notebook_is_run():
    assert {file.stem for file in ROOT.glob("notebooks/*.ipynb")} == set(EXPECTED)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_notebook_runs(name, tmp_path_factory):
    notebook = execute(name, tmp_path_factory.mktemp("nb"))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pictures, printed = EXPECTED[name]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
    assert re.search(printed, str(outputs))
