"""Everything that can be measured about one model's leakage, in one result."""

from cbmlib.auditing.of_arrays import audit
from cbmlib.auditing.of_models import audit_model
from cbmlib.auditing.result import Audit, Estimate, Sides

__all__ = ["Audit", "Estimate", "Sides", "audit", "audit_model"]
