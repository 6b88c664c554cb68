"""Exports of format 1 have no checksums, so their files are proved ours by writing them again.

Nothing here may change with the rest of deburr: it says what that release wrote.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import ModelCardData

from deburr.export.card import licence_of
from deburr.export.manifest import MANIFEST_FILE, Manifest
from deburr.files import checksum
from deburr.model.source import ModelSource


def checksums(
    manifest: Manifest, source: ModelSource, folder: Path, write_weights: Callable[[Manifest, Path], None]
) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix=".deburr-", dir=folder) as scratch:
        write_weights(manifest, Path(scratch))
        originals = {name: source.folder / name for name in manifest.files}
        originals |= {"README.base.md": source.folder / "README.md", MANIFEST_FILE: folder / MANIFEST_FILE}
        originals |= {path.name: path for path in Path(scratch).iterdir()}
        # No checksum is empty, so a copy whose original is gone counts as changed.
        found = {name: checksum(originals[name]) if originals[name].is_file() else "" for name in manifest.files}
    return found | {"README.md": hashlib.sha256(_card(manifest, source).encode()).hexdigest()}


def _card(manifest: Manifest, source: ModelSource) -> str:
    licence = licence_of(source)
    on_hub = manifest.base_revision is not None
    metadata = ModelCardData(
        base_model=manifest.base_model if on_hub else None,
        library_name="peft" if manifest.format == "lora" else "transformers",
        tags=["deburr", "abliterated"],
        **licence,
    )
    revision = f" at revision `{manifest.base_revision}`" if on_hub else ""
    markers = json.dumps(manifest.markers, ensure_ascii=False, indent=1)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", markers))])
    return f"""---
{metadata.to_yaml()}
---

# {manifest.base_model.rpartition("/")[2]}, with one habit removed

This is {"a LoRA adapter for" if manifest.format == "lora" else "an edited copy of"} `{manifest.base_model}`{revision}.
deburr projected a habit's directions out of {len(manifest.projections)} of its modules.

Licence: that of the base model ({licence.get("license_name") or licence.get("license") or "not stated in its card"}).

## What was removed

Replies that contain any of these markers:

{fence}json
{markers}
{fence}

## Measured scores

{_scores(manifest)}

The rate is the share of greedy replies to the target prompts that contain a marker or are degenerate.
KL is the divergence from the base model on neutral prompts, in nats per token.

## Caution

One edit can weaken related behaviours too, safety refusals among them. Test what you rely on before you use this model.

## Rebuild

`{MANIFEST_FILE}` holds the edit. This writes the same weights from the base model:

```sh
deburr rebuild {MANIFEST_FILE} --to rebuilt{"" if on_hub else " --model BASE_MODEL_FOLDER"}
```
"""


def _scores(manifest: Manifest) -> str:
    trial = manifest.trial
    rows = [
        "| | rate | KL |",
        "| --- | --- | --- |",
        f"| base model, search prompts | {manifest.baseline_rate:.0%} | 0 |",
    ]
    for label, scores in (
        (f"trial {trial.number}, search prompts", trial),
        (f"trial {trial.number}, holdout prompts", manifest.holdout),
        ("these files, reloaded, holdout prompts", manifest.verification),
    ):
        if scores is not None and scores.rate is not None:
            rows.append(f"| {label} | {scores.rate:.0%} | {scores.kl:.4f} |")
    unscored = f"\n\nTrial {trial.number} was abandoned before it was fully scored." if trial.rate is None else ""
    return "\n".join(rows) + unscored
