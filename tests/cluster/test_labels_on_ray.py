"""As a script, this runs in a network namespace with only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import clusters
import pytest
from encoders import MINILM
from helpers import ROOT, chairlift

from chairlift.cli import main
from chairlift.labelling import defaults
from chairlift.models.model import load_model


@pytest.mark.slow
def test_labels_are_the_same_on_ray(tiny, tmp_path):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    command = [*clusters.ISOLATED, sys.executable, __file__, tiny, tmp_path]
    load_model(MINILM)  # downloads it while there is a network
    offline = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, check=True, env=os.environ | offline)


def compare(model, folder):
    source, examples = Path(folder, "in.csv"), Path(folder, "examples.csv")
    source.write_text("text\n" + "".join(f"row {i}\n" for i in range(40)) + "x" * 2000 + "\n")
    examples.write_text("text,label\nlost it,card lost\nwhere is it,card late\nno notes,cash\n")
    flags = ["batch", source, "--prompt", "{text}", "--examples", examples, "--model", model]
    alone, shared = Path(folder, "a.parquet"), Path(folder, "b.parquet")
    chairlift(*flags, "-o", alone, status=3)
    chairlift(*flags, "-o", shared, "--limit", 5)
    assert "| <user>row 0" in chairlift(*flags, "-o", shared, "--ray", "local", status=3).stderr
    assert shared.read_bytes() == alone.read_bytes()

    # With no model named, a node loads both, and comes to the same method by itself.
    defaults.DEFAULT_MODEL = model
    source.write_text("text\n" + "".join(f"my card {i} is lost or late\n" for i in range(40)))
    for output, more in ((alone, []), (shared, ["--ray", "local"])):
        assert main([*map(str, flags[:-2]), "-o", str(output), "--overwrite", *more]) == 0
    assert shared.read_bytes() == alone.read_bytes()


if __name__ == "__main__":
    clusters.require_loopback()
    compare(*sys.argv[1:])
