"""The model card of an export."""

import json
import re
from typing import Any

from huggingface_hub import ModelCardData, metadata_load

from deburr.export.manifest import MANIFEST_FILE, Manifest
from deburr.model.source import ModelSource

_LICENCE_KEYS = ("license", "license_name", "license_link")


def model_card(manifest: Manifest, source: ModelSource) -> str:
    licence = _licence(source)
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


def _licence(source: ModelSource) -> dict[str, Any]:
    try:
        metadata = metadata_load(source.folder / "README.md") or {}
    except Exception:  # a missing card, or any of YAML's errors: neither may cost the user an export
        metadata = {}
    return {key: metadata[key] for key in _LICENCE_KEYS if key in metadata}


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
