"""Batch planning around any function. Knows nothing of models."""

from deburr.batching.memory import parse_size
from deburr.batching.oom import is_out_of_memory
from deburr.batching.planner import Attempt, BatchPlanner

__all__ = ["Attempt", "BatchPlanner", "is_out_of_memory", "parse_size"]
