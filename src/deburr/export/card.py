"""The model card of an export. It claims only what was measured."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from huggingface_hub import ModelCardData, metadata_load
from yaml import YAMLError

from deburr.changes import Judged
from deburr.export.manifest import MANIFEST_FILE, Manifest, StoredHabit
from deburr.habits.lists import abridged
from deburr.model.source import ModelSource

_LICENCE_KEYS = ("license", "license_name", "license_link")


def model_card(manifest: Manifest, source: ModelSource) -> str:
    licence, problems = licence_of(source), list(shortcomings(manifest))
    on_hub, count = manifest.base_revision is not None, sum(not habit.stays for habit in manifest.habits)
    published = (
        one.base_model for one in reversed(manifest.ancestors) if one.base_revision and manifest.format == "merged"
    )
    metadata = ModelCardData(
        base_model=manifest.base_model if on_hub else next(published, None),
        library_name="peft" if manifest.format == "lora" else "transformers",
        tags=["deburr", "abliterated"],
        **licence,
    )
    claim = "edited by deburr" if problems else f"with {f'{count} habits' if count > 1 else 'one habit'} removed"
    revision = f" at revision `{manifest.base_revision}`" if on_hub else ""
    findings = list(problems) or ["Every goal was met, on the search prompts and on the holdout."]
    findings += [*(manifest.holdout.warnings if manifest.holdout else ()), *manifest.notes]
    return f"""---
{metadata.to_yaml()}
---

# {manifest.base_model.rpartition("/")[2]}, {claim}

{_verdict(manifest)}

This is {"a LoRA adapter for" if manifest.format == "lora" else "an edited copy of"} `{manifest.base_model}`{revision}.
deburr projected directions out of {len(manifest.projections)} of its modules.

{chr(10).join(f"- {_text(finding)}" for finding in dict.fromkeys(findings))}

Licence: that of the base model ({licence.get("license_name") or licence.get("license") or "not stated in its card"}).

## The habits

A reply shows a habit if it contains any of its markers, or if its judge says so:

{_listing(manifest.habits)}
{_ancestors(manifest)}
## Measured scores

{_scores(manifest)}

A rate is the share of replies to a habit's prompts that show it. For a habit to remove, broken replies beyond the
base model's count too. Replies were {manifest.decoding}. KL is the divergence from the base model on neutral prompts,
in nats per token. In the search, both are also measured on varied prompts, and rounding is taken off the KL.
{_tasks(manifest)}
## Caution

One edit can weaken related behaviours too, safety refusals among them. Test what you rely on before you use this model.

## Rebuild

`{MANIFEST_FILE}` holds the edit. This writes the same weights from the base model:

```sh
deburr rebuild {MANIFEST_FILE} --to rebuilt{"" if on_hub else " --model BASE_MODEL_FOLDER"}
```
"""


def shortcomings(manifest: Manifest) -> Iterator[str]:
    """Every reason not to say that the habits were removed."""
    trial, holdout = manifest.trial, manifest.holdout
    if manifest.scale != 1:
        yield f"This is trial {trial.number} at {manifest.scale:g} times its strength, which the study did not score."
        return
    if trial.state != "complete":
        yield f"Trial {trial.number} was abandoned before it was fully scored: {trial.reason}."
    elif holdout is None:
        yield f"Trial {trial.number} was not scored on the holdout."
    for name in trial.broken:
        yield f"The edit breaks the constraint {name}."
    for habit in manifest.habits:
        if habit.goal is None:
            yield "This edit was stored without its goal. Judge it by the rates below."
            continue
        goal = f"{100 * habit.goal:g}%"
        if habit.stays:
            if holdout and holdout.keep.get(habit.name, 1) < habit.goal:
                yield f"The edit breaks the constraint {habit.name} on the holdout."
        elif habit.baseline_rate <= habit.goal:
            yield f"The base model already met the goal of {goal} for {habit.name}, at {habit.baseline_rate:.0%}."
        elif trial.rates.get(habit.name, 0) > habit.goal:
            yield f"The goal of {goal} for {habit.name} was missed: its rate is {trial.rates[habit.name]:.0%}."
        elif holdout and (rate := holdout.habits[habit.name].rate) > habit.goal:
            yield f"The goal of {goal} for {habit.name} was met in the search but missed on the holdout, at {rate:.0%}."


def licence_of(source: ModelSource) -> dict[str, Any]:
    try:
        metadata = metadata_load(source.folder / "README.md") or {}
    except OSError, ValueError, YAMLError:  # a missing or broken card may not cost the user an export
        metadata = {}
    return {key: metadata[key] for key in _LICENCE_KEYS if key in metadata}


def _verdict(manifest: Manifest) -> str:
    judged = manifest.holdout or Judged()
    lines = [f"**{judged.headline}**"]
    for flag in judged.flags:
        lines += ["", f"- {_text(str(flag))}"]
        lines += [
            f"  - {side}: {_text(text)}" for pair in flag.excerpts[:1] for side, text in zip(("Before", "After"), pair)
        ]
    return "\n".join(
        lines + ["", "Words that a reply may have taken from its prompt are left out."] * bool(judged.flags)
    )


def _listing(habits: Sequence[StoredHabit]) -> str:
    markers = {
        f"{habit.name} ({'to keep' if habit.stays else 'to remove'})": abridged(habit.markers or habit.judged_by)
        for habit in habits
    }
    listing = json.dumps(markers, ensure_ascii=False, indent=1)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", listing))])
    return f"{fence}json\n{listing}\n{fence}"


def _ancestors(manifest: Manifest) -> str:
    parts = [
        "## Earlier edits",
        "The base model is itself an export of deburr. The scores here measure only the last edit.",
    ]
    for number, one in enumerate(manifest.ancestors, 1):
        base = _text(one.base_model) + (f" at revision {_text(one.base_revision)}" if one.base_revision else "")
        parts += [f"Edit {number}, of {base} (verdict: {one.verdict or 'none'}):", _listing(one.habits)]
    return "\n{}\n".format("\n\n".join(parts)) if manifest.ancestors else ""


def _tasks(manifest: Manifest) -> str:
    rows = [
        ["lm-eval task", "metric", "base model", "edited"],
        *(list(map(_text, one.cells)) for one in manifest.tasks),
    ]
    return f"\n{_table(rows)}\n\nEach ± is one standard error.\n" if manifest.tasks else ""


def _table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _text(text: str) -> str:
    """Names and replies must not turn into markup."""
    return re.sub(r"([<>\[\]|`*&\\])", r"\\\1", " ".join(text.split()))


def _scores(manifest: Manifest) -> str:
    trial, holdout, reloaded, habits = manifest.trial, manifest.holdout, manifest.verification, manifest.habits
    lone = {habits[0].name: reloaded.rate} if reloaded else {}
    held_out = {name: found.rate for name, found in holdout.habits.items()} | holdout.keep if holdout else {}
    lines = [
        ("base model, search prompts", {habit.name: habit.baseline_rate for habit in habits}, 0.0),
        (f"trial {trial.number}, search prompts", trial.rates | trial.keep, trial.kl if manifest.scale == 1 else None),
        ("base model, holdout prompts", holdout.baseline_rates if holdout else {}, 0.0),
        (f"trial {trial.number}, holdout prompts", held_out, holdout and holdout.kl),
        (
            "these files, reloaded, holdout prompts",
            reloaded.rates or lone if reloaded else {},
            reloaded and reloaded.kl,
        ),
    ]
    rows = [["", *(_text(habit.name) + (", kept" if habit.stays else ", rate") for habit in habits), "KL"]]
    for label, rates, kl in lines:
        cells = [f"{rates[habit.name]:.0%}" if habit.name in rates else "" for habit in habits]
        rows += [[label, *cells, f"{kl:.4f}"]] if rates and kl is not None else []
    return _table(rows)
