"""Columns that have types of their own, as in Parquet, JSON and data frames, as plain cells.

A plain cell is text, a float, or the bytes of an image file. Every column is first made an array of
Apache Arrow, whose types include lists and records (structs) of named fields.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from cbmlib.tables.files import require_within
from cbmlib.tables.table import NO_PLAIN_VALUE, TEXT, Table

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def from_parquet(path: Path, names_classes: bool) -> Table:
    """Read a Parquet file, once its metadata has shown that it is within the limits."""
    with parquet.ParquetFile(path) as file:
        rows = file.metadata.num_rows
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        width = sum(chunk.num_values for chunk in chunks) // max(rows, 1)  # with lists spread out
        require_within(path, rows, width, size=sum(group.total_byte_size for group in groups))
        stored = file.read()
    return from_arrow(path, stored if names_classes else stored.replace_schema_metadata())


def from_arrow(path: Path, source: Any) -> Table:
    """Read anything that offers an Arrow stream, such as a frame of Polars.

    Hugging Face's datasets store a class as a number, and its name in the table's metadata.
    """
    table = pa.table(source)
    metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if "ClassLabel" in str(features.get(name)):
            column = [_class_names(cell, features[name]) for cell in column.to_pylist()]
        columns.append((name, column))
    return from_columns(path, columns, range(1, len(table) + 1))


def _class_names(cell: Any, feature: Any) -> Any:
    """Return the cell with a name for each class number in it. A hidden class, -1, is a blank.

    `feature` is Hugging Face's description of the column, which is nested as the cell is.
    """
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


def from_columns(path: Path, columns: Iterable[tuple[Any, Any]], lines: Sequence[int]) -> Table:
    """Make a table of pairs of a name and its values. Rows without any value are left out."""
    parts: list[pd.Series] = []
    for name, values in columns:
        parts += _plain_columns(str(name).strip(), _as_arrow(values))
    cells = pd.DataFrame(dict(enumerate(parts)), index=range(len(lines))).set_axis(lines)
    is_filled = np.zeros(len(lines), bool)
    for part in parts:
        is_filled |= np.asarray(part.notna() & (part != ""), bool)
    return Table.of(path, [part.name for part in parts], cells[is_filled])


def _as_arrow(values: Any) -> pa.Array:
    """Return the values as an Arrow array, which holds text if they are of no one type."""
    if isinstance(values, pa.ChunkedArray):
        return values
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # of mixed types, or such as paths
        # For a list, `pd.isna` returns an array, so only a plain True means a blank.
        return pa.array(["" if pd.isna(value) is True else str(value) for value in values])


def _holds_vectors(lists: pa.Array) -> bool:
    """Say whether the lists are all equally long, and hold no text.

    A missing list does not count, and lists that are all empty are no vectors.
    """
    lengths = compute.unique(compute.list_value_length(lists).drop_null()).to_pylist()
    return "string" not in str(lists.type.value_type) and len(lengths) == 1 and lengths[0] > 0


def _plain_columns(name: str, column: pa.Array) -> Iterator[pd.Series]:
    """Yield the column as named columns of floats, bytes or text.

    A record's fields become NAME.FIELD, and equally long lists of numbers NAME_0, NAME_1 and so on.
    Other flat lists become text such as Edema|Mass, or "none" if they are empty. Any other nested
    cell becomes `NO_PLAIN_VALUE`, a text that is refused if the column is read as a category.
    """
    kind = column.type
    if pa.types.is_struct(kind):
        fields = {field.name: compute.struct_field(column, field.name) for field in kind}
        if fields.keys() == {"bytes", "path"}:  # an image of Hugging Face's datasets
            has_bytes = fields["bytes"].null_count < len(column)
            yield from _plain_columns(name, fields["bytes" if has_bytes else "path"])
        else:
            for field_name, values in fields.items():
                yield from _plain_columns(f"{name}.{field_name}", values)
    elif isinstance(kind, LISTS) and _holds_vectors(column):
        items = compute.list_flatten(column)
        is_known = np.asarray(column.is_valid())
        width = len(items) // is_known.sum()
        # `items` has all lists end to end, without the missing ones. Each row's begins here.
        starts = (is_known.cumsum() - 1) * width
        for index in range(width):
            places = pa.array(starts + index, mask=~is_known)
            yield from _plain_columns(f"{name}_{index}", items.take(places))
    elif isinstance(kind, LISTS) and not pa.types.is_nested(kind.value_type):
        lists = column.to_pylist()
        texts = [None if cell is None else "|".join(map(str, cell)) or "none" for cell in lists]
        yield from _plain_columns(name, pa.array(texts, pa.string()))
    elif pa.types.is_nested(kind):
        yield pd.Series([NO_PLAIN_VALUE] * len(column), name=name, dtype=TEXT)
    elif pa.types.is_floating(kind):
        yield pd.Series(np.asarray(column), name=name)
    elif "binary" in str(kind):
        yield pd.Series(column.to_pylist(), name=name, dtype=object)
    else:
        texts = column.to_pandas(integer_object_nulls=True).astype(TEXT)
        yield texts.fillna("").str.strip().rename(name)
