import json
import shutil
from dataclasses import replace

import pytest

from benchmarks.workload import Question, write_split
from fusevqa.commands.grid import GRID_CELLS
from fusevqa.commands.main import main
from fusevqa.data.datasets import vqav2
from tests.samples import FIRST_IMAGE_PATH


@pytest.mark.slow
def test_grid_scores_every_cell_with_published_accuracy(
    baseline_config_path, color_dataset_root, tmp_path, capsys, monkeypatch
):
    root = shutil.copytree(
        color_dataset_root, tmp_path / "vqa", ignore=shutil.ignore_patterns("*val*")
    )
    write_split(
        root,
        "val",
        [
            (
                (color_dataset_root / FIRST_IMAGE_PATH).read_bytes(),
                [Question("Red?", ["no"] * 10)] * 3,
            )
        ],
    )
    monkeypatch.setattr(vqav2, "PUBLISHED", replace(vqav2.PUBLISHED, questions=3))
    flags = [f"--data.root={root}", f"--out={tmp_path}"]
    main(["grid", str(baseline_config_path), "prior", *flags])
    systems = json.loads((tmp_path / "results.json").read_text())["systems"]
    assert [system["name"] for system in systems] == [*GRID_CELLS, "prior"]
    descriptions = {system["name"]: system["description"] for system in systems}
    assert len({json.dumps(description) for description in descriptions.values()}) == 21
    examples = descriptions["greedy_by_question-6"]["examples"]
    assert (examples["by"], examples["shots"]) == ("question", 6)
    assert descriptions["stochastic-16"]["answerer"]["beams"] == 5
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    row = next(line for line in lines if line[:1] == ["stochastic-16"])
    accuracy = next(system["accuracy"] for system in systems if system["name"] == row[0])
    assert (row[1], row[-1]) == (f"{accuracy:.2f}", "62.39")
    assert "| 62.39 |" in (tmp_path / "summary.md").read_text().replace("\\", "")
    assert "without Further Training" in (tmp_path / "report.html").read_text()


def test_only_flag_selects_cells(
    baseline_config_path, color_dataset_root, tmp_path, run_failing_command
):
    flags = [f"--data.root={color_dataset_root}", f"--out={tmp_path}", "--limit=1"]
    main(["grid", str(baseline_config_path), *flags, "--only=*y-0,greedy-2"])
    assert sorted(path.stem for path in tmp_path.glob("raw/*")) == ["greedy-0", "greedy-2"]
    assert "greedy_tags-4" in run_failing_command(
        "grid", baseline_config_path, *flags, "--only=greedy-3"
    )
    assert "prior.yaml" in run_failing_command("grid", "prior", *flags)
