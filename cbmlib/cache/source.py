"""cbmlib's own source, as a graph of definitions that refer to one another by name.

A definition is a function, a class, a constant or an import at the top of a module. A key holds
only the definitions that its values can reach, so other edits leave the cache valid. The graph
errs towards too much: a class counts whole, and so does a file that is imported as a module.
Whatever an annotation names counts too.

A key is the hash under which the cache keeps a result. A place is where a definition stands: a
module and a name in it.
"""

import ast
import functools
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parents[1]
ON_IMPORT = "<on import>"  # a module's other statements, which count whenever it is used
Place = tuple[str, str]  # a module's full name, and a name in it


def _module_name(file: Path) -> str:
    """Return the dotted name of one of cbmlib's files, such as "cbmlib.cache.source"."""
    parts = file.relative_to(FOLDER.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


# Read on import: a file that is edited later is not the code that runs.
SOURCES = {_module_name(file): file.read_bytes() for file in sorted(FOLDER.rglob("*.py"))}
PACKAGES = {module.rpartition(".")[0] for module in SOURCES}


class Reach(NamedTuple):
    """All the code that some definitions can lead to."""

    places: set[Place]
    digest: str  # of that code, without its comments, docstrings and messages
    attributes: frozenset[tuple[str, str]]  # each `owner.name` in it, as a pair


class _Module(NamedTuple):
    statements: dict[str, list[ast.stmt]]  # by the name that they define
    imports: dict[str, list[str]]  # the full dotted names that each imported name may stand for


@functools.cache
def reach(roots: frozenset[Place]) -> Reach:
    """Follow the names in the definitions at `roots`, and in those that they name, to the end."""
    reached = set(roots)
    waiting = list(roots)
    while waiting:
        new_places = _definition(*waiting.pop()).refers_to - reached
        reached |= new_places
        waiting += new_places
    definitions = [_definition(*place) for place in sorted(reached)]
    text = "\n".join(definition.text for definition in definitions if definition.text)
    attributes = frozenset().union(*(definition.attributes for definition in definitions))
    return Reach(reached, hashlib.sha256(text.encode()).hexdigest(), attributes)


def places_behind(module: str, attributes: Collection[str]) -> Iterator[Place]:
    """Return what code that holds a module may use: all of a file, or a package's `attributes`."""
    if module in SOURCES and module not in PACKAGES:
        attributes = {*_parsed(module).statements, *_parsed(module).imports}
    return places_in(module, attributes)


def places_in(module: str, names: Collection[str]) -> Iterator[Place]:
    """Yield the places of those `names` that a module of cbmlib defines or imports.

    This goes on into submodules, as `cbmlib.measures.leakage` does. Other packages yield nothing.
    """
    if module not in SOURCES:
        return
    yield module, ON_IMPORT
    for name in names:
        if name in _parsed(module).statements or name in _parsed(module).imports:
            yield module, name
        yield from places_behind(f"{module}.{name}", names)


class _Definition(NamedTuple):
    """The code behind one name, the places that it uses, and each `owner.name` in it."""

    text: str
    refers_to: set[Place]
    attributes: set[tuple[str, str]]


@functools.cache
def _definition(module: str, name: str) -> _Definition:
    """Return the code that gives a name its value in a module, and the places that it uses.

    The code is the text of its syntax tree without prose, and is empty if the module lacks the
    name. An imported name refers to the definition that it was imported from.
    """
    statements = [_WithoutProse().visit(node) for node in _parsed(module).statements.get(name, [])]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    attributes = {_owner_and_name(node) for node in nodes if isinstance(node, ast.Attribute)}
    attribute_names = {attribute for _, attribute in attributes}
    # A text may be a name too, as in a quoted annotation.
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names |= {text for text in texts if isinstance(text, str)}

    imports = _parsed(module).imports
    refers_to = set(places_in(module, names))
    for used_name in names:
        for target in imports.get(used_name, []):  # which may be a module
            refers_to.update(places_behind(target, attribute_names | names))
    for target in imports.get(name, []):
        home, _, original_name = target.rpartition(".")
        refers_to.update(places_in(home, [original_name]))
    text = "".join([*map(ast.dump, statements), *imports.get(name, [])])
    return _Definition(text and f"{module} {name} {text}", refers_to, attributes)


def _owner_and_name(attribute: ast.Attribute) -> tuple[str, str]:
    """Return the last two names of an expression such as `spec.settings.epochs`.

    Those are ("settings", "epochs"). The owner is empty if it has no name, as in `f().epochs`.
    """
    match attribute.value:
        case ast.Name(id=owner) | ast.Attribute(attr=owner):
            return owner, attribute.attr
    return "", attribute.attr


@functools.cache
def _parsed(module: str) -> _Module:
    """Return a module's top-level statements, and its imports, even those within functions."""
    tree = ast.parse(SOURCES[module])
    statements = defaultdict(list)
    for statement in tree.body:
        for name in _names_defined_by(statement):
            statements[name].append(statement)
    imports = defaultdict(list)
    for node in _all_statements(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imports[alias.asname or alias.name].append(f"{node.module}.{alias.name}")
        elif isinstance(node, ast.Import):
            for alias in node.names:  # `import a.b` binds a, and `import a.b as c` binds a.b
                target = alias.name if alias.asname else alias.name.partition(".")[0]
                imports[alias.asname or target].append(target)
    return _Module(dict(statements), dict(imports))


def _all_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements at any depth. Unlike `ast.walk`, this skips the many expressions."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _all_statements(child)


def _names_defined_by(statement: ast.stmt) -> list[str]:
    """Return the names under which a top-level statement counts in a key.

    Imports, which `_parsed` collects apart, and docstrings have none. Nor has `RECIPES[name] =
    ...`, which registers a kind of model, or a block for type checkers, which never runs.
    """
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Assign(targets=[ast.Subscript(value=ast.Name(id="RECIPES"))]):
            return []  # a run's key takes its recipe by value, without the title and colour
        case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
            return []
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[]):
            return []
    return [ON_IMPORT]


class _WithoutProse(ast.NodeTransformer):
    """Removes what only people read: docstrings, the messages of errors and warnings, sentences.

    So no number that is cached may depend on a sentence in cbmlib's source, such as a prompt.
    """

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        match node.value:
            case ast.Constant() | ast.Call(func=ast.Attribute(ast.Name("warnings"), "warn")):
                return None
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call):
            node.exc = node.exc.func
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant("a sentence") if _is_sentence(node.value) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        pieces = [part.value if isinstance(part, ast.Constant) else "{}" for part in node.values]
        wording = "".join(map(str, pieces))
        return ast.Constant("a sentence") if _is_sentence(wording) else self.generic_visit(node)


def _is_sentence(value: object) -> bool:
    """Return whether a value is a text of several words that ends as a sentence does."""
    return isinstance(value, str) and " " in value and value.endswith((".", "?"))
