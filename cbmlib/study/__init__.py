"""A grid of models and seeds, with its searches, its cache and its workers."""

from cbmlib.study.measuring import Measure
from cbmlib.study.outline import Dataset, Outline
from cbmlib.study.results import Results
from cbmlib.study.search import Search
from cbmlib.study.study import Study
from cbmlib.study.variants import Factor, Models, Variant, variant

__all__ = [
    "Dataset",
    "Factor",
    "Measure",
    "Models",
    "Outline",
    "Results",
    "Search",
    "Study",
    "Variant",
    "variant",
]
