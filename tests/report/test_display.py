from quantize_tool.report.display import Display


def test_a_slow_stage_shows_its_rate(monkeypatch):
    display = Display()
    for now, done in ((0, 0), (8, 0.5)):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        display.progress("Weighing layers", done, rows=2)
    assert display.bar.tasks[0].fields["detail"] == "0.25 rows/s, 0:00:08 left"
