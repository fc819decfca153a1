"""Choosing the reader for a file."""

import re
from pathlib import PurePath

from betahat.sources.files.cell_table import CellTable
from betahat.sources.files.columnar import TypedTable
from betahat.sources.files.delimited import Delimited
from betahat.sources.files.grid import GridCells
from betahat.sources.files.inputs import Input
from betahat.sources.files.options import refuse_given
from betahat.sources.files.tables import FileRequest, FileTable
from betahat.sources.files.text import TextFile, not_a_table

_SIGNATURES = {
    rb"PAR1": "parquet",
    rb"ARROW1|\xff\xff\xff\xff": "arrow",
    rb"PK\x03\x04": "xlsx",
    rb"\xd0\xcf\x11\xe0": "xls",
    rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\x00": "dta",
    rb"\$FL[23]@": "sav",
    rb"\x00{12}\xc2\xea\x81\x60": "sas7bdat",
    rb"HEADER RECORD\*{7}": "xpt",
    rb'(?:\xef\xbb\xbf)?\s*\[\s*(?:\{\s*["}]|\]\s*$)': "json",
    rb'(?:\xef\xbb\xbf)?\s*\{\s*"': "jsonl",
}
_WORKBOOKS = ("xlsx", "xls", "ods")
#: Files of data that are not read, and that chardet cannot name.
_OTHER_KINDS = {
    rb"RD[AX][23]\n|X\n\x00\x00\x00": "an R data file",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x04\x05]\x95": "a Python pickle",
}


def open_table(source: Input, request: FileRequest) -> FileTable:
    start = source.head(256)
    for signature, kind in _OTHER_KINDS.items():
        if re.match(signature, start):
            raise not_a_table(source.name, kind)
    found = next((name for signature, name in _SIGNATURES.items() if re.match(signature, start)), None)
    by_suffix = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}.get(PurePath(source.path.lower()).suffix)
    format = request.file.format or found or by_suffix or "csv"
    if format in ("parquet", "arrow"):
        return TypedTable(source, format, request)
    if format in ("dta", "sav", "sas7bdat", "xpt"):
        from betahat.sources.files.labelled import LabelledTable

        return LabelledTable(source, format, request)
    cells: GridCells
    if format not in _WORKBOOKS:
        refuse_given(request.file, ["sheet"], source.name, "which is not a workbook")
    if format in _WORKBOOKS:
        from betahat.sources.files.sheets import Sheet

        cells = Sheet(source, request.file, request.wanted)
    elif format == "jsonl":
        from betahat.sources.files.json_lines import JsonLines

        cells = JsonLines(TextFile(source, request.file.encoding), frozenset(request.wanted))
    elif format == "json":
        from betahat.sources.files.json_array import JsonArray

        cells = JsonArray(TextFile(source, request.file.encoding), frozenset(request.wanted))
    else:
        cells = Delimited(TextFile(source, request.file.encoding), request.file, request.wanted)
    return CellTable(source, cells, request)
