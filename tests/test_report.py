import os
import re
import shutil
import subprocess

import pytest

from deburr.pipeline.reporting import report as write_report
from deburr.results import Result
from deburr.study.output import write_result

HOSTILE = "</td><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


def test_a_browser_shows_every_chart_and_runs_no_prompt(finished, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        assert not os.environ.get("CI"), "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    output = shutil.copytree(finished[0].with_name("out"), tmp_path / "out")
    result = Result.read(output)
    example = result.selected.holdout.examples[0]
    example.prompt = example.after = HOSTILE
    write_result(output, result)
    report = write_report(output)
    flags = "--headless --disable-gpu --disable-quic --no-first-run"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    command = [browser, *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={tmp_path}/profile"]
    page = subprocess.run([*command, "--dump-dom", report.as_uri()], capture_output=True, text=True, timeout=120).stdout
    assert re.findall(r'<figure id="(\w+)"><h3>[^<]*</h3><svg', page) == [
        "front",
        "progress",
        "strengths",
        "separation",
        "projection",
        "batches",
    ]
    assert "<title>deburr" in page and "<script" not in page and "<img" not in page
    assert page.count("&lt;script&gt;") == 2
    assert not re.search(r'(src|href)="[^#]', page)
