"""Formats of tables that cbmlib has no parser for, each with a line of Python that converts it."""

import re
from pathlib import Path

from cbmlib.errors import CbmlibError

_TO_CSV = ".to_csv('table.csv', index=False)"

# Each format's name, a pattern for the first bytes of its files, and its conversion.
FOREIGN_FORMATS = {
    "an ARFF file": (
        rb"(?i)(\xef\xbb\xbf)?(\s|%[^\n]*\n)*@relation\s",
        "pandas.DataFrame(scipy.io.arff.loadarff(path)[0])"
        ".map(lambda cell: cell.decode() if type(cell) is bytes else cell)" + _TO_CSV,
    ),
    "an old or a locked Excel file": (rb"\xd0\xcf\x11\xe0", "pandas.read_excel(path)" + _TO_CSV),
    "an OpenDocument spreadsheet": (
        rb"PK.{28}mimetype.{0,64}opendocument",
        "pandas.read_excel(path)" + _TO_CSV,
    ),
    "a Stata file": (rb"<stata_dta>|[q-s][\x01\x02]\x01\0", "pandas.read_stata(path)" + _TO_CSV),
    "an SPSS file": (rb"\$FL[23]", "pandas.read_spss(path)" + _TO_CSV),
    "a SAS file": (
        rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
        "pandas.read_sas(path, encoding='latin-1')" + _TO_CSV,
    ),
    "a Feather file": (rb"ARROW1\0|FEA1\0", "pandas.read_feather(path)" + _TO_CSV),
    "an R data file": (rb"(RD[XA][23]\n)?X\n\0", "pyreadr.read_r(path).popitem()[1]" + _TO_CSV),
    "an HDF5 file": (rb"\x89HDF", "pandas.read_hdf(path)" + _TO_CSV),
    "a web page": (rb"(?i)\s*<(!doctype html|html|table)\b", "pandas.read_html(path)[0]" + _TO_CSV),
    "an XML file": (rb"<\?xml version", "pandas.read_xml(path, parser='etree')" + _TO_CSV),
    "a MATLAB file": (rb"MATLAB \d\.", "pandas.DataFrame(scipy.io.loadmat(path)[NAME])" + _TO_CSV),
    "a NumPy array": (rb"\x93NUMPY", "pandas.DataFrame(numpy.load(path))" + _TO_CSV),
    "an SQLite database": (
        rb"SQLite format 3\0",
        "pandas.read_sql('select * from NAME', sqlite3.connect(path))" + _TO_CSV,
    ),
    "packed with zip, bzip2, xz or Zstandard": (
        rb"PK\x03\x04.{26}[ -~]{1,200}\.csv|BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd",
        "pandas.read_csv(path)" + _TO_CSV,
    ),
    "a pickle, and opening one runs its code": (
        rb"\x80[\x02-\x05]",
        "pandas.read_pickle(a_path_that_you_trust)" + _TO_CSV,
    ),
}


def refuse_foreign_table(path: Path, start: bytes) -> None:
    """Raise if a file that begins with `start` is in one of the `FOREIGN_FORMATS`."""
    for kind, (signature, conversion) in FOREIGN_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise CbmlibError(
                f"{path} is {kind}. cbmlib does not read that. Convert it in Python: {conversion}"
            )
