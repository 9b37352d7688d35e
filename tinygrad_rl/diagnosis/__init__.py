"""Findings about a graph. ``examine.py`` is the way in; each other file knows some kinds."""

from tinygrad_rl.diagnosis.examine import diagnose
from tinygrad_rl.diagnosis.findings import Finding, Findings

__all__ = ["Finding", "Findings", "diagnose"]
