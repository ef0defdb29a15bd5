"""Everything that can be measured about one model's leakage, in one result."""

from cbmlib.auditing.findings import Estimate, Sides
from cbmlib.auditing.inputs import audit, audit_model
from cbmlib.auditing.page import Audit

__all__ = ["Audit", "Estimate", "Sides", "audit", "audit_model"]
