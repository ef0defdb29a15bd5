"""Columns that have types of their own, as in Parquet, JSON and data frames, as plain cells."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from cbmlib.tables.files import require_within
from cbmlib.tables.table import NO_PLAIN_VALUE, TEXT, Header

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def from_parquet(path: Path, names_classes: bool) -> tuple[Header, pd.DataFrame]:
    with parquet.ParquetFile(path) as file:
        about = file.metadata
        groups = [about.row_group(index) for index in range(about.num_row_groups)]
        values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        width = values // max(about.num_rows, 1)
        require_within(path, about.num_rows, width, sum(g.total_byte_size for g in groups))
        stored = file.read()
    return from_arrow_table(stored, names_classes)


def from_arrow_table(source: Any, names_classes: bool) -> tuple[Header, pd.DataFrame]:
    """Convert anything that offers an Arrow stream, such as a frame of Polars.

    Hugging Face's datasets store a class as a number, and its name in the table's metadata.
    """
    table = pa.table(source)
    metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {}) if names_classes else {}
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if "ClassLabel" in str(features.get(name)):
            column = _as_arrow([_class_names(cell, features[name]) for cell in column.to_pylist()])
        columns.append((name, column))
    return _from_arrow(columns, range(1, len(table) + 1))


def _class_names(cell: Any, feature: Any) -> Any:
    """Return the cell with a name for each class number in it. A hidden class, -1, is a blank."""
    if isinstance(feature, list):
        feature = feature[0]
    if feature.get("_type") in ("Sequence", "List", "LargeList"):
        feature = feature["feature"]
    if isinstance(cell, list):
        return [_class_names(item, feature) for item in cell]
    if isinstance(cell, dict):
        return {key: _class_names(item, feature.get(key, {})) for key, item in cell.items()}
    if feature.get("_type") == "ClassLabel" and isinstance(cell, int):
        return feature["names"][cell] if cell >= 0 else None
    return cell


def from_values(
    columns: list[tuple[str, Any]], lines: Sequence[int]
) -> tuple[Header, pd.DataFrame]:
    return _from_arrow([(name, _as_arrow(values)) for name, values in columns], lines)


def _as_arrow(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # of mixed types, or such as paths
        return pa.array(["" if pd.isna(value) is True else str(value) for value in values])


def _from_arrow(
    columns: list[tuple[str, pa.Array]], lines: Sequence[int]
) -> tuple[Header, pd.DataFrame]:
    parts = [part for name, column in columns for part in _plain_columns(name.strip(), column)]
    cells = pd.DataFrame(dict(enumerate(part for _, part in parts))).set_axis(lines)
    empty = np.all([cells[i].isna() | (cells[i] == "") for i in cells], axis=0)
    return Header([name for name, _ in parts]), cells[~empty] if parts else cells[:0]


def _is_vectors(lists: pa.Array) -> bool:
    lengths = compute.unique(compute.list_value_length(lists).drop_null()).to_pylist()
    return "string" not in str(lists.type.value_type) and len(lengths) == 1 and lengths[0] > 0


def _plain_columns(name: str, column: pa.Array) -> Iterator[tuple[str, pd.Series]]:
    """Floats and bytes stay as they are. Equally long lists of numbers become NAME_0 and so on.

    Other lists become findings, such as Edema|Mass.
    """
    kind = column.type
    if pa.types.is_struct(kind):
        fields = {field.name: compute.struct_field(column, field.name) for field in kind}
        if fields.keys() == {"bytes", "path"}:  # an image of Hugging Face's datasets
            inside = fields["bytes"].null_count < len(column)
            yield from _plain_columns(name, fields["bytes" if inside else "path"])
            return
        for field_name, part in fields.items():
            yield from _plain_columns(f"{name}.{field_name}", part)
    elif isinstance(kind, LISTS) and _is_vectors(column):
        flat, known = compute.list_flatten(column), np.asarray(column.is_valid())
        width = len(flat) // known.sum()
        for index in range(width):
            places = pa.array((known.cumsum() - 1) * width + index, mask=~known)
            yield from _plain_columns(f"{name}_{index}", flat.take(places))
    elif isinstance(kind, LISTS) and not pa.types.is_nested(kind.value_type):
        lists = column.to_pylist()
        texts = [None if cell is None else "|".join(map(str, cell)) or "none" for cell in lists]
        yield from _plain_columns(name, pa.array(texts, pa.string()))
    elif pa.types.is_nested(kind):
        yield name, pd.Series([NO_PLAIN_VALUE] * len(column), dtype=TEXT)
    elif pa.types.is_floating(kind):
        yield name, pd.Series(np.asarray(column))
    elif "binary" in str(kind):
        yield name, pd.Series(column.to_pylist(), dtype=object)
    else:
        yield name, column.to_pandas(integer_object_nulls=True).astype(TEXT).fillna("").str.strip()
