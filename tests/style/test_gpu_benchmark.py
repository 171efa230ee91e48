from benchmarks.gpu import layers


def test_rehearsal_prints_every_row(capsys):
    layers.main(["--rehearse"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len(rows) == 7
    assert all(float(row.split("|")[4]) > 0 for row in rows[1:])
