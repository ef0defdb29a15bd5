"""Everything that can be measured about one model's leakage, in one result."""

from cbmlib.auditing.auditor import audit, audit_model
from cbmlib.auditing.findings import Estimate, Sides
from cbmlib.auditing.page import Audit

__all__ = ["Audit", "Estimate", "Sides", "audit", "audit_model"]
