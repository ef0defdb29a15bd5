"""Plain arrays in, numbers with intervals out. Nothing here knows a model."""

from cbmlib.measures.estimators import clm, conditional_entropy, leakage
from cbmlib.measures.overlap import top_overlap
from cbmlib.measures.sample import Estimate, Sample

__all__ = ["Estimate", "Sample", "clm", "conditional_entropy", "leakage", "top_overlap"]
