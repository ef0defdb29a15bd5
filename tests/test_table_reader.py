"""However a table is saved, it reads like the clean one or is refused with the cause."""

import csv
import gzip
import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmlib import CbmlibError
from cbmlib.tables import read_sources
from cbmlib.tables.cells import read_classes, read_numbers
from cbmlib.tables.columns import concept_columns
from cbmlib.tables.files import LIMITS, NOT_UTF8, as_csv, read_arrays, read_text

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
LABELS = ["café", "Größe; groß", 'the "best", really', "two\nlines", "None", "007", "=1+1"]
SPELLINGS = [("0", "1"), ("no", "yes"), ("FALSE", "True"), ("N", "Y"), ("0.0", "1.0")]
records = st.lists(
    st.tuples(
        st.sampled_from(LABELS),
        st.sampled_from([0, 1, None]),
        st.floats(-1e9, 1e9) | st.integers(-(10**6), 10**6).map(lambda n: n / 1000),
    ),
    max_size=12,
).map(lambda rows: [("first", 1, 0.5), ("second", 0, 2.0), *rows])
CLEAN = "label,ripe,z_1\na,1,0.5\nb,0,1.25\nb,,-3\n"


def read(content, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_sources(path, ["label", "ripe", "z_*"], **options)
    (column,) = concept_columns(table, ["ripe"], {"": None})
    concept = [None if value != value else value for value in column.as_frame(table).iloc[:, 0]]
    numbers = read_numbers(table, table.names("z_*"))[:, 0]
    return list(zip(read_classes(table, "label", "a class"), concept, numbers, strict=True))


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


@pytest.mark.slow
@seeded
@given(
    records,
    st.sampled_from([(",", "."), ("\t", "."), (";", ","), (";", "."), (",", ","), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [["Résumé, 2024"], []], [["label"], ["", "", ""]], [["sep=;"]]]),
    st.sampled_from([str, str.upper, lambda name: name.title().replace("_", " ")]),
    st.sampled_from(SPELLINGS),
    st.permutations(range(3)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_saved_text_reads_like_the_clean_table(
    rows, marks, encoding, newline, quoting, title, case, spelling, order, extras
):
    (delimiter, decimal), (padded, gaps, zipped), buffer = marks, extras, io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows(title)
    cells = [
        [y, "" if c is None else spelling[c].replace(".", decimal), repr(z).replace(".", decimal)]
        for y, c, z in rows
    ]
    for row in [list(map(case, ["label", "ripe", "z_1"])), *cells]:
        writer.writerow([f" {row[i]}\N{NO-BREAK SPACE}" if padded else row[i] for i in order])
        writer.writerows([[], ["", "", ""]] * gaps)
    content = buffer.getvalue().encode(encoding)
    assert read(gzip.compress(content) if zipped else content) == rows


@pytest.mark.slow
@settings(seeded, max_examples=30)
@given(records, st.booleans())
def test_xlsx_and_parquet_read_like_the_clean_table(rows, as_flags):
    typed = [(y, bool(c) if as_flags and c is not None else c, z) for y, c, z in rows]
    table = pd.DataFrame(typed, columns=["Label", "ripe ", "z_1"], index=range(0, 3 * len(rows), 3))
    assert read(table.to_parquet(index=True)) == rows
    indented = [(None, *row) for row in [table.columns, *typed]]
    found = read(workbook(notes=[["About"]], data=[["A title"], [], *indented]))
    assert [row[:2] for row in found] == [row[:2] for row in rows]
    assert [row[2] for row in found] == pytest.approx([row[2] for row in rows], rel=1e-14)


@pytest.mark.slow
@seeded
@given(st.data())
def test_a_damaged_file_is_read_or_refused_in_one_line(data):
    table = pd.read_csv(io.StringIO(CLEAN))
    forms = [CLEAN.encode(), gzip.compress(CLEAN.encode(), mtime=0), table.to_parquet()]
    content = data.draw(st.sampled_from(forms))
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.sampled_from([start, start + 1, len(content)]))
    try:
        rows = read(content[:start] + data.draw(st.binary(max_size=4)) + content[end:])
    except CbmlibError as error:
        assert "\n" not in str(error)
    else:
        assert all(
            np.isfinite(z) and c in (0, 1, None) for _, c, z in rows if not isinstance(c, str)
        )


@pytest.mark.slow
@seeded
@given(st.lists(st.text("=+-@\t\r\n;,\"' a1", min_size=1), min_size=1, max_size=4))
def test_written_text_never_starts_a_formula(texts):
    written = as_csv(pd.DataFrame({texts[0]: texts, "number": -1.5}))
    rows = list(csv.reader(io.StringIO(written, newline="")))
    assert [row[1] for row in rows[1:]] == ["-1.5"] * len(texts)
    for (cell, _), text in zip(rows, [texts[0], *texts], strict=True):
        assert cell.replace("'", "") == text.replace("'", "")
        assert cell.lstrip()[:1] not in set("=+-@") or cell[1:].isdigit()


@pytest.mark.parametrize("text", ["é", "Größe;µ €", "“q”", '<?xml encoding="koi8-r"?>é'])
def test_the_encoding_of_a_short_file_is_never_guessed(text, tmp_path):
    marked = [f"\ufeff{text}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")]
    for content in (text.encode(), *marked):
        (tmp_path / "a").write_bytes(content)
        assert read_text(tmp_path / "a") == (text, [])
    (tmp_path / "a").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "a") == (text, [NOT_UTF8])


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("здоров,болен", "cp1251"),
        ("да,нет", "koi8-r"),
        ("ζωή,ψήφω", "cp1253"),
        ("בריא,חולה", "cp1255"),
        ("نعم,لا", "cp1256"),
        ("健康,病気", "shift_jis"),
        ("はい,いいえ", "euc-jp"),
        ("正常,異常", "big5"),
        ("정상,이상", "euc-kr"),
    ],
)
def test_another_script_stops_until_its_encoding_is_named(words, encoding, tmp_path):
    (tmp_path / "a").write_bytes(words.encode(encoding))
    with pytest.raises(CbmlibError, match="--encoding"):
        read_text(tmp_path / "a")
    assert read_text(tmp_path / "a", encoding=encoding) == (words, [])
    (tmp_path / "a").write_bytes(words.encode())
    assert read_text(tmp_path / "a", encoding=encoding) == (words, [])


@pytest.mark.parametrize(
    "words",
    [
        "informação,não,é",
        "ÉTÉ,à côté,«ça»,œuf",
        "hyvä,pää,jäätelö",
        "irmã,limões,così,1ère,grøn,på,Ø",
        "¿Sí?,niño,1º",
        "µg/m³,°C,££££",
    ],
)
def test_western_text_needs_no_option(words, tmp_path):
    (tmp_path / "a").write_bytes(words.encode("cp1252"))
    assert read_text(tmp_path / "a") == (words, [NOT_UTF8])


@pytest.mark.parametrize(("words", "encoding"), [("mały,duży", "cp1250"), ("grün,weiß", "cp850")])
def test_other_accents_get_a_note_that_names_the_option(words, encoding, tmp_path):
    (tmp_path / "a").write_bytes(words.encode(encoding))
    assert read_text(tmp_path / "a")[1] == [NOT_UTF8]
    assert read_text(tmp_path / "a", encoding=encoding) == (words, [])


def test_control_characters_do_not_hide_utf_8(tmp_path):
    (tmp_path / "a").write_bytes("\x1b[32mZürich".encode())
    assert read_text(tmp_path / "a") == ("\x1b[32mZürich", [])


def test_a_wrong_encoding_is_refused_and_utf_16_needs_no_mark():
    for encoding, message in (("ascii", "neither UTF-8 nor ascii"), ("rot13", "Python's")):
        with pytest.raises(CbmlibError, match=message):
            read(CLEAN.replace("a,1", "é,1").encode("cp1252"), encoding=encoding)
    assert read(CLEAN.encode("utf-16-le"), encoding="utf-16-le") == read(CLEAN)


@pytest.mark.parametrize(
    ("cells", "delimiter", "options", "values"),
    [
        (["1.234", "5"], ",", {}, [1.234, 5]),
        (["1.234", "0,5"], ";", {}, [1234, 0.5]),
        (["1.234", "0.5"], ";", {}, [1.234, 0.5]),
        (['"1,234"', '"1,234.5"'], ",", {}, [1234, 1234.5]),
        (["1 234,5", "\N{MINUS SIGN}1,5E-3"], ";", {}, [1234.5, -0.0015]),
        (["1,234", "5"], ";", {"decimal": ","}, [1.234, 5]),
    ],
)
def test_the_other_cells_say_what_a_mark_means(cells, delimiter, options, values):
    lines = [["label", "ripe", "z_1"], *(["a", "1", cell] for cell in cells)]
    assert [z for *_, z in read("\n".join(map(delimiter.join, lines)), **options)] == values


def test_a_parquet_column_of_lists_becomes_columns():
    table = pd.DataFrame({"label": ["a", "b"], "ripe": [1, 0], "z": [[0.5, 1], [2.5, 3]]})
    table = table.assign(photo=[b"\xff", b"\xfe"], box=[{"at": [1]}, {"at": [2]}])
    assert read(table.to_parquet()) == [("a", 1, 0.5), ("b", 0, 2.5)]


def test_a_wildcard_takes_numpys_first_column_and_not_pandas_row_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("# z_0,Unnamed: 0,z_1\n1,2,True\n")
    table = read_sources(tmp_path / "a.csv", ["z_*"])
    assert table.names("z_*") == table.names("*") == ["z_0", "z_1"]
    assert read_numbers(table, ["# z_0", "z_1"]).tolist() == [[1, 1]]


SHEET = [["label", "ripe", "z_1"], ["a", 1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n  \n", "is empty"),
        ("label,ripe,z_1\n", "no rows"),
        (CLEAN[:-4], "Line 4 .* 2 cells"),
        (CLEAN.replace("0.5", "0,5"), "Line 2 .* 4 cells"),
        (CLEAN.replace("a,1", '"a,1'), "Line 2"),
        (CLEAN + "Total,1,-1.25", "Line 5 .*totals"),
        (CLEAN.replace("a,1", '"a,1').replace("b,,", 'b",,'), "Line 2 .*swallow the next 2 rows"),
        (CLEAN.replace("label", "класс").encode("cp1251"), "not UTF-8.*--encoding"),
        (CLEAN + 'a,1,"2', "Line 5 .*quote"),
        (CLEAN.replace("ripe", "rip"), "Unknown column 'ripe'. Did you mean 'rip'"),
        (CLEAN.replace("z_1", "ripe"), "two columns"),
        (CLEAN.replace("-3", "inf"), "Line 4 .*'inf' under 'z_1'"),
        (CLEAN.replace("-3", ""), "Line 4 .*a blank under 'z_1'"),
        (CLEAN.replace("\na,", "\nNA,"), "Line 2 .*'NA' under 'label'"),
        (CLEAN.replace("b,,", "b,1.7,"), "Line 4 .*a score from 0 to 1"),
        (CLEAN.replace("b,,", "b,yse,"), "Line 4 .*'yse'"),
        ("label;ripe;z_1\na;1;1.234\n", "Line 2 .*--decimal"),
        (b"\x89PNG\0\0", "not CSV"),
        (b"\xd0\xcf\x11\xe0", "old or a locked"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        (workbook(one=SHEET)[:-40], "cut short"),
        (workbook(one=SHEET, two=SHEET), "--sheet"),
        (workbook(one=[*SHEET, ["a", 1, "=1+1"]]), r"Line 3 .*'=1\+1'"),
        (pd.DataFrame(SHEET[1:], columns=SHEET[0]).to_parquet()[:-9], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_unclear_table_is_refused_with_its_cause(content, message):
    with pytest.raises(CbmlibError, match=message):
        read(content)


@pytest.mark.parametrize("limit", LIMITS)
def test_every_format_keeps_every_limit(limit, monkeypatch, tmp_path):
    monkeypatch.setitem(LIMITS, limit, 2)
    table = pd.read_csv(io.StringIO(CLEAN))
    for content in (CLEAN, table.to_parquet(), workbook(one=SHEET + SHEET[1:] * 2)):
        with pytest.raises(CbmlibError, match=f"limit of 2 {limit}"):
            read(content)
    np.savez(tmp_path / "a.npz", labels=np.zeros((3, 3)))
    with pytest.raises(CbmlibError, match=f"limit of 2 {limit}"):
        read_arrays(tmp_path / "a.npz", ["labels"], [])


def test_a_size_is_judged_unpacked_and_before_loading(monkeypatch, tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w") as archive,
        archive.open("labels.npy", "w") as file,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(CbmlibError, match="over the limit"):
        read_arrays(tmp_path / "a.npz", ["labels"], [])
    monkeypatch.setitem(LIMITS, "bytes unpacked", 20_000)
    for packed in (gzip.compress(b"a" * 10**5), workbook(one=[["a" * 30_000]])):
        assert len(packed) < 20_000
        with pytest.raises(CbmlibError, match="bytes unpacked"):
            read(packed)
