from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[2]


def test_the_tutorial_runs_and_its_results_display_themselves(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples" / "tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=120).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.data for output in outputs if "data" in output]
    pictures = [data["image/svg+xml"] for data in shown if "image/svg+xml" in data]
    assert len(pictures) == 4
    assert "0.03808" in pictures[1] and "target_gradient" in pictures[3]
    assert shown[-1]["text/plain"] == "No findings."
    assert "w_111 is now 0.321466" in "".join(output.get("text", "") for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert (tmp_path / "stepper.html").exists()
