"""The progress line."""

import time

from tfa_ext.reporting.progress import Progress


def test_the_time_left_leaves_out_compiling(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    progress = Progress("train", 0, 7000)
    for now[0], done in ((50.0, 100), (60.0, 1100)):
        progress.show(done, {"rss_bytes": 1})
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("train   1%") and "left" not in first
    assert "100 steps/s" in second and second.endswith("00:59 left")
