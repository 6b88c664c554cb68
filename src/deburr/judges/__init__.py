"""Detectors for habits that no marker spells: a function, a classifier, a chat model, a server, or a user's pairs."""

from deburr.config import Config, JudgeSpec, set_name
from deburr.judges.judge import Judge

__all__ = ["Judge", "judges_of"]


def judges_of(config: Config) -> dict[str, Judge]:
    """By the name of their prompt set."""
    return {set_name(name): _judge(target.judge, config) for name, target in config.targets.items() if target.judge}


def _judge(spec: JudgeSpec, config: Config) -> Judge:
    if spec.function is not None:
        from deburr.judges.function import FunctionJudge

        return FunctionJudge(spec.function)
    if spec.url is not None:
        from deburr.judges.remote import RemoteJudge

        return RemoteJudge(spec)
    from deburr.judges.local import ChatJudge, Classifier

    return (Classifier if spec.label else ChatJudge)(spec, config)
