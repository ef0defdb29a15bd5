"""Everything that can be measured about one model's leakage, in one result."""

from cbmlib.auditing.inputs import audit, audit_model
from cbmlib.auditing.page import Audit
from cbmlib.measures import Estimate

__all__ = ["Audit", "Estimate", "audit", "audit_model"]
