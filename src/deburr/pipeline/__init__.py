"""The order of stages."""

from deburr.pipeline.running import run

__all__ = ["run"]
