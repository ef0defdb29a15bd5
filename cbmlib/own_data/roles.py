"""Giving each chosen column of a table one role."""

from cbmlib.errors import CbmlibError
from cbmlib.tables import Table

THE_REST = "*"


def assign(
    table: Table, single: dict[str, str | None], several: dict[str, str | None]
) -> dict[str, list[str]]:
    """Each role's columns, from one name or from a pattern. A role that is None gets none.

    No wildcard takes a column that has a single role, and a bare * takes what is left.
    """
    roles: dict[str, list[str]] = {role: [] for role in (*single, *several)}
    for role, name in single.items():
        roles[role] = [] if name is None else [table.name(name)]
    singles = {name for names in roles.values() for name in names}
    patterns = {role: pattern for role, pattern in several.items() if pattern is not None}
    for role in sorted(patterns, key=lambda role: patterns[role] == THE_REST):
        taken = {name for names in roles.values() for name in names}
        roles[role] = table.names(patterns[role], taken if patterns[role] == THE_REST else singles)
        if patterns[role] == THE_REST:  # an id among them would carry the rows' order
            table.notes.append(
                f"--{role} '*' took {len(roles[role])} columns, first {roles[role][:8]}."
            )

    first: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            other = first.setdefault(name, role)
            if other != role and {other, role} != {"representation", "features"}:
                raise CbmlibError(
                    f"--{other} and --{role} both take the column {name!r}. Narrow one of them."
                )
    return roles
