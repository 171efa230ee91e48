import re
import shutil

import pytest

from ossdg_components.data import PROTOCOLS
from ossdg_components.training import benchmark, format_table
from tests.support.runs import TINY_FLAGS, TINY_SETTINGS
from tests.support.trees import write_images


@pytest.fixture
def root(tmp_path):
    protocol = PROTOCOLS["office31"]
    classes = [*protocol.known, "pen", "bottle"]
    names = [f"{d}/{c}/{i}.png" for d in protocol.domains for c in classes for i in range(2)]
    return write_images(tmp_path / "data", *names)


def test_finished_runs_are_skipped_and_target_labels_ignored(ossdg, root, tmp_path):
    def run_benchmark(out, *more, status=0):
        arguments = "office31", "--root", root, "--out", tmp_path / out, "--method", "dsu-ova"
        return ossdg("benchmark", *arguments, *TINY_FLAGS, *more, status=status)

    table = run_benchmark("a", "--seeds", 0, "--seeds", 1)
    assert "±" in table
    assert re.search(r"dsu-ova, published.*65\.99", table)
    weights = tmp_path / "a/office31/dsu-ova-quick/amazon-0/model.safetensors"
    written_time = weights.stat().st_mtime_ns
    assert run_benchmark("a", "--seeds", 0, 1) == table
    assert weights.stat().st_mtime_ns == written_time
    assert "steps was 6, now 7" in run_benchmark("a", "--steps=7", status=1)
    for old, new in (("pen", "swap"), ("mug", "pen"), ("swap", "mug")):
        (root / "dslr" / old).rename(root / "dslr" / new)
    run_benchmark("b")
    other_weights = tmp_path / "b" / weights.relative_to(tmp_path / "a")
    assert other_weights.read_bytes() == weights.read_bytes()


def test_results_of_other_data_are_never_reused(root, tmp_path):
    def run_benchmark():
        return benchmark("office31", root, "erm", out=tmp_path / "runs", **TINY_SETTINGS)

    assert run_benchmark()[0]["acc_unknown"] is not None
    shutil.rmtree(root / "dslr" / "pen")
    assert run_benchmark()[0]["acc_unknown"] is None
    write_images(root, "amazon/mug/new.png")
    with pytest.raises(FileExistsError, match="its images, masks or pretrained file differ"):
        run_benchmark()


def test_leave_one_out_sweep_gives_one_line_for_each_value(ossdg, root, tmp_path):
    arguments = "--method", "erm", "tests.support.runs:Plain", "--leave_one_out", "dslr"
    sweep = "--sweep", "erm.label_smoothing=0,0.5"
    table = ossdg(
        "benchmark", "office31", "--root", root, "--out", tmp_path, *arguments, *sweep, *TINY_FLAGS
    )
    assert "to dslr" in table
    assert [line.split("|")[1].strip() for line in table.splitlines()[2:]] == [
        "erm, quick, erm.label_smoothing=0.0",
        "erm, quick, erm.label_smoothing=0.5",
        "Plain, quick",
    ]


def test_table_averages_pairs_then_gives_the_spread_over_seeds():
    common = {"protocol": "pacs", "method": "erm", "preset": "quick", "source": "photo"}
    scores = [(0, 0.2), (0, 0.4), (1, 0.5), (1, 0.5)]
    assert "40.0 ± 14.1" in format_table([common | {"seed": s, "h_score": h} for s, h in scores])


def test_table_rejects_rows_of_different_protocols():
    row = {"method": "erm", "preset": "quick", "source": "photo", "seed": 0}
    with pytest.raises(ValueError, match="one protocol"):
        format_table([row | {"protocol": "pacs"}, row | {"protocol": "office31"}])
