"""Setting a model's concepts: to their true values along a curve, or to others in a what-if."""

from cbmlib.interventions.curves import Curve, Expert, intervention_curve
from cbmlib.interventions.edits import pairs_of, what_if_scores
from cbmlib.interventions.what_ifs import fit_anchor, what_if

__all__ = [
    "Curve",
    "Expert",
    "fit_anchor",
    "intervention_curve",
    "pairs_of",
    "what_if",
    "what_if_scores",
]
