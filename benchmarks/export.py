"""Export against loading, editing and saving with `transformers`: python -m benchmarks.export"""

import subprocess
import sys
import tempfile
from pathlib import Path

import deburr
from benchmarks.common import MEDIUM, ROOT, Plain, row, timed

PEAK = """
import atexit
atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))
"""
OURS = """
import sys, deburr.cli.main
deburr.cli.main.main(['export', sys.argv[1] + '/out', '--to', sys.argv[1] + '/ours'])
"""
THEIRS = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + '/base')
for name, edit in json.load(open(sys.argv[1] + '/out/model/deburr.json'))['projections'].items():
    weight, basis = model.get_submodule(name).weight.data, torch.tensor(edit['basis'])
    weight.copy_(weight - edit['strength'] * basis.T @ (basis @ weight.float()))
model.save_pretrained(sys.argv[1] + '/theirs', max_shard_size='100MB')
transformers.AutoTokenizer.from_pretrained(sys.argv[1] + '/base').save_pretrained(sys.argv[1] + '/theirs')
"""
IDLE = "import deburr.pipeline.exporting"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = Plain(MEDIUM)
        plain.model.save_pretrained(Path(folder) / "base", max_shard_size="100MB")
        plain.tokenizer.save_pretrained(Path(folder) / "base")
        settings = {
            "search.method": "curve",
            "study.trials": 1,
            "export.verify": False,
            "target.prompts.slice": ":20",
            "neutral.prompts.slice": ":20",
        }
        deburr.run(
            deburr.Config.from_file(
                ROOT / "configs/apologies.toml",
                settings,
                model=f"{folder}/base",
                output=f"{folder}/out",
                max_new_tokens=6,
            )
        )
        row("whole process, 0.72 GB in 8 shards", "seconds", "peak GB", header=True)
        for label, code in (("`transformers`", THEIRS), ("`deburr export`", OURS), ("deburr's imports alone", IDLE)):
            printed: list[str] = []
            command = [sys.executable, "-c", PEAK + code, folder]
            seconds = timed(lambda: printed.extend(subprocess.check_output(command, text=True).split()))  # noqa: B023
            row(label, f"{seconds:.1f}", f"{int(printed[-1]) * 1024 / 1e9:.2f}")


if __name__ == "__main__":
    main()
