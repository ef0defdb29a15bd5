"""Setting a model's concepts: to their true values along a curve, or to others in a what-if.

`next_concept` says which concept an expert should check next.
"""

from cbmlib.interventions.choosing import best_fixed_order, next_concept
from cbmlib.interventions.curves import Curve, Expert, intervention_curve
from cbmlib.interventions.edits import pairs_of, what_if_scores
from cbmlib.interventions.what_ifs import fit_anchor, what_if

__all__ = [
    "Curve",
    "Expert",
    "best_fixed_order",
    "fit_anchor",
    "intervention_curve",
    "next_concept",
    "pairs_of",
    "what_if",
    "what_if_scores",
]
