"""Everything that can be measured about one model's leakage, in one result.

`inputs` checks what a user gives, and makes a `case` of it. `auditor` and `by_concept` measure it,
`checks` decides whether there is a leak, and `verdict` whether that is benign. `findings` holds the
answers, and `page` and `plots` show them. `own_scores` refuses concepts that are a model's scores,
and `control` is the test that such a model can take.
"""

from cbmlib.auditing.control import Control, random_control
from cbmlib.auditing.inputs import audit, audit_model
from cbmlib.auditing.page import Audit

__all__ = ["Audit", "Control", "audit", "audit_model", "random_control"]
