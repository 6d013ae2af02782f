"""Identification of a file that was given where UTF-8 text is expected."""

import codecs
import re
from pathlib import Path

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")  # the second starts a zip with no members
_HEADER_BYTES = 1024
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
_TYPE_BY_SIGNATURE = {
    **dict.fromkeys(_ZIP_SIGNATURES, "a zip archive"),
    b"\x1f\x8b": "a gzip archive",
    b"\xfd7zXZ\x00": "an XZ archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive",
    b"\x93NUMPY": "a NumPy array file",
    **dict.fromkeys((bytes([0x80, protocol]) for protocol in range(2, 6)), "a Python pickle"),
    b"PAR1\x15": "a Parquet file",
    b"\x89HDF": "an HDF5 file",
    b"%PDF-": "a PDF document",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"ply\nformat binary": "a binary PLY cloud",
}
_ZIP_TYPE_BY_MEMBER = {b"/data.pkl": "a PyTorch checkpoint", b"[Content_Types].xml": "an Office document"}
_ENCODING_BY_BYTE_ORDER_MARK = {
    codecs.BOM_UTF32_LE: "UTF-32",  # before UTF-16, whose mark is a prefix of it
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def is_zip_file(path: Path) -> bool:
    """Check the signature only, so that a truncated zip is still identified as a zip."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in _ZIP_SIGNATURES


def identify_file_type(data: bytes) -> str | None:
    """Return a phrase such as "a zip archive" or "UTF-16 text", or None if the header can be UTF-8 text."""
    header = data[:_HEADER_BYTES]
    for mark, encoding in _ENCODING_BY_BYTE_ORDER_MARK.items():
        if header.startswith(mark):
            return f"{encoding} text"
    file_types = [name for signature, name in _TYPE_BY_SIGNATURE.items() if header.startswith(signature)]
    if header.startswith(_ZIP_SIGNATURES):
        file_types += [name for member, name in _ZIP_TYPE_BY_MEMBER.items() if member in header]
    if file_types:
        return file_types[-1]
    return "binary data" if _CONTROL_BYTE.search(header) else None
