"""Studies stored in format 1, read as format 2. Their files stay as they are.

Nothing here may change with the rest of deburr: it says what those studies meant.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompts
from deburr.edit.projection import Edit, Projection
from deburr.results import LONE_HABIT
from deburr.study.artifacts import Artifacts
from deburr.study.definition import NO_SAMPLING

_SPLITS = ("fit", "search", "holdout")
_KEEP_NOTE = "This study began in format 1, which measured [[keep]] tables on prompts that were not held out."
_OVERLAP_NOTE = "This study began in format 1, and {count} of its holdout prompts are also fit or search prompts."


def migrated(file: str, content: Any, artifacts: Artifacts) -> Any:
    if file == "definition.json":
        return _definition(content, artifacts)
    if file == "prompts.json":
        return _prompts(content, _stored(artifacts, "definition.json"))
    if file == "baseline.json":
        return content | {"marked": {LONE_HABIT: content["marked"]}, "slips": {LONE_HABIT: content["spans"]}}
    if file.startswith("fit-round-"):
        lesson = {"slips": content["original_spans"], "survivors": content["surviving_spans"]}
        return {"fit": _fit(content), "lessons": {LONE_HABIT: lesson}}
    if file == "fit.safetensors":
        return _fit(content) if "strengths" in content else None
    if file.startswith("holdout-") and content["keep"]:
        return content | {"keep": {}}  # those were the search's figures
    return content


def migrated_record(stored: dict[str, Any]) -> dict[str, Any]:
    objectives = stored["trial"].get("objectives")
    rates = {LONE_HABIT: objectives[0]} if objectives else {}
    return {key: value for key, value in stored.items() if key != "failed_prompts"} | {"rates": rates}


def scorer_code(artifacts: Artifacts) -> dict[str, str]:
    """The digest of each scorer's own file."""
    return {name: spec["code"] for name, spec in _stored(artifacts, "definition.json")["settings"]["scorers"].items()}


def same_prompts(stored: Prompts, source: str, read: Sequence[Conversation], suffix: str) -> bool:
    """Format 1 dropped a row's input and its system prompt, so the study goes on without them."""
    name, _, key = source.rpartition(".")
    if name not in stored.sets:
        return False
    in_order = key != "prompts" or name.startswith("keep.")
    prompts = stored.sets[name]["search" if key == "prompts" else key] if in_order else stored.sets[name]
    texts = [prompt.conversation.prompt for prompt in prompts]
    known = set(texts)

    def as_stored(text: str) -> str:
        parts = text.split("\n\n")
        starts = ("\n\n".join(parts[:count]) + suffix for count in range(1, len(parts)))
        return text if text in known else next((start for start in starts if start in known), text)

    now = [as_stored(conversation.prompt) for conversation in read]
    return now == texts if in_order else set(now) == known


def edit(params: Mapping[str, float], artifacts: Artifacts) -> Edit:
    """What a trial's parameters meant, before norms are preserved."""
    search = _stored(artifacts, "definition.json")["settings"]["search"]
    bases, fitted = _stored(artifacts, "directions.safetensors")["basis"], _stored(artifacts, "fit.safetensors")
    first, last = int(search["first_layer"] * len(bases)), len(bases) - 1
    sites = [site for site in _stored(artifacts, "writers.json") if site["layer"] >= first]
    rows = list(dict.fromkeys((site["layer"], site["branch"]) for site in sites))
    projections = {}
    for site in sites:
        layer = params["direction_layer"] if search["directions"] == "shared" else site["layer"]
        layer = min(max(layer, 0), last)
        basis = bases[int(layer)]
        if layer != int(layer):
            basis = _orthonormal(torch.lerp(basis, bases[int(layer) + 1], layer % 1))
        depth, kind = (site["layer"] - first) / max(last - first, 1), "mlp" if site["branch"] else "attention"
        if "strengths" in fitted:
            row, centred = rows.index((site["layer"], site["branch"])), 2 * depth - 1
            shape = {"balance": 1 if site["branch"] else -1, "tilt": centred, "bulge": 1 - 3 * centred**2}
            reshaping = params["scale"] * math.exp(sum(params[name] * value for name, value in shape.items()))
            strength = float(fitted["strengths"][row] * reshaping)
            basis = basis + params.get("refinement", 1.0) * fitted["offsets"][row]
        else:
            distance = (depth - params[f"{kind}_centre"]) / params[f"{kind}_width"]
            strength = params[f"{kind}_strength"] * math.exp(-(distance**2) / 2)
            if strength < 0.01:
                continue
        basis = basis if site["gain"] is None else basis * torch.tensor(site["gain"])
        projections[site["name"]] = Projection(_orthonormal(basis), strength)
    return Edit(projections)


def _orthonormal(directions: Tensor) -> Tensor:
    rows: list[Tensor] = []
    for row in directions:
        for earlier in rows:
            row = row - (row * earlier).sum(-1, keepdim=True) * earlier
        rows.append(normalize(row, dim=-1, eps=1e-6))
    return torch.stack(rows)


def _stored(artifacts: Artifacts, file: str) -> Any:
    return artifacts.require(file).content


def _fit(content: dict[str, Any]) -> dict[str, Any]:
    return {"strengths": content["strengths"][:, None], "offsets": content["offsets"]}


def _definition(content: dict[str, Any], artifacts: Artifacts) -> dict[str, Any]:
    settings, fit, prompts = content["settings"], artifacts.get("fit.safetensors"), artifacts.get("prompts.json")
    target = {"name": LONE_HABIT, "markers": content["config"]["target"]["markers"], "remove": "behaviour"}
    notes = [fit.content["skipped"]] if fit and "skipped" in (fit.content or ()) else []
    notes += [_KEEP_NOTE] * bool(settings["keep"])
    if prompts is not None and prompts.version == 1:
        texts = prompts.content["texts"]
        seen = {text for name, some in texts.items() if not name.endswith(".holdout") for text in some}
        if count := sum(text in seen for text in (*texts["target.holdout"], *texts["neutral.holdout"])):
            notes.append(_OVERLAP_NOTE.format(count=count))
    loading = {"quantize": settings["loading.quantize"]}
    return content | {
        "begun_in_format": 1,
        "settings": settings | {"dtype": content["dtype"], "decoding": NO_SAMPLING, "loading": loading},
        "habits": {"target": target}
        | {f"keep.{name}": keep | {"name": name} for name, keep in settings["keep"].items()},
        "scorers": {name: {k: v for k, v in spec.items() if k != "code"} for name, spec in settings["scorers"].items()},
        "prompts": {},
        "model_name": content["config"]["model"],
        "notes": notes,
    }


def _prompts(content: dict[str, Any], definition: dict[str, Any]) -> dict[str, Any]:
    def prompts(stored: str, *sources: str) -> list[dict[str, Any]]:
        own = next(definition["sources"][name] for name in sources if name in definition["sources"])["system_prompt"]
        system = definition["settings"]["system_prompt"] if own is None else own
        return [
            {"conversation": Conversation.of(text).with_system(system), "tokens": tokens}
            for text, tokens in zip(content["texts"][stored], content["tokens"][stored])
        ]

    sets = {
        name: {split: prompts(f"{name}.{split}", f"{name}.{split}", f"{name}.prompts") for split in _SPLITS}
        for name in ("target", "neutral")
    }
    for name in definition["settings"]["keep"]:
        kept = prompts(f"keep.{name}", f"keep.{name}.prompts")
        sets[f"keep.{name}"] = {"fit": kept[::2], "search": kept, "holdout": []}
    return {"sets": sets, "reply_prefix": content["reply_prefix"]}
