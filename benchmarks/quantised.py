"""A study's GGUF adapter in a real llama-server, on the base model at Q4_K_M: python -m benchmarks.quantised OUTPUT"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import UNSEEN, Plain, lines, row
from deburr.pipeline.exporting import export
from deburr.pipeline.saved import SavedStudy
from tests import llama_cpp


def main() -> None:
    output = Path(sys.argv[1])
    study = SavedStudy.read(output)
    base, detector = study.model().source.folder, study.task.targets[0].detector
    prompts = Plain(str(base)).encode(lines(UNSEEN / "errands.txt")[:30])
    with tempfile.TemporaryDirectory() as name:
        whole, quantised, adapter = (Path(name) / f"{part}.gguf" for part in ("whole", "quantised", "adapter"))
        command = [llama_cpp.program("llama-quantize"), llama_cpp.convert(base, whole), quantised, "Q4_K_M"]
        subprocess.run(command, check=True, capture_output=True)
        export(output, adapter, format="gguf")
        with llama_cpp.server(quantised) as complete:
            before = [complete(prompt, n_predict=60)["content"] for prompt in prompts]
        row(f"an adapter of {adapter.stat().st_size // 1000} kB", "with a marker, of 30", "as without it", header=True)
        row("without it", sum(detector.find("", text).shown for text in before), "")
        with llama_cpp.server(quantised, "--lora", adapter) as complete:
            for scale in (0, 1):
                replies = [complete(one, n_predict=60, lora=[{"id": 0, "scale": scale}])["content"] for one in prompts]
                same = sum(old == new for old, new in zip(before, replies))
                row(f"at scale {scale}", sum(detector.find("", text).shown for text in replies), same)
    print(*(f"\n- {old[:100]!r}\n+ {new[:100]!r}" for old, new in zip(before[:3], replies)))


if __name__ == "__main__":
    main()
