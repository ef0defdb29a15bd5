"""Everything that can be measured about one model's leakage, in one result.

- `inputs` checks what a user gives, with `unseen` and `probabilities`, and makes a `case` of it.
- `auditor`, `by_concept`, `agreement` and `performance` measure it.
- `checks` decides whether there is a leak, and `verdict` whether that is benign.
- `findings` holds the numbers. `answers` puts them in plain words, and `advice` says what to do.
- `result` is what the user gets. `sections`, `plots` and `page` show it.
- `own_scores` refuses concepts that are a model's scores, with the tests of `weighted_sums`.
  `control` is such a model's test.

`candidates` and `label_errors` say what a leak may be.
"""

from cbmlib.auditing.control import Control, random_control
from cbmlib.auditing.inputs import audit, audit_model
from cbmlib.auditing.result import Audit

__all__ = ["Audit", "Control", "audit", "audit_model", "random_control"]
