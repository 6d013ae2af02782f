"""A zip writer whose output is byte-identical on every machine."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

from guards.archive import PREDICTIONS
from guards.track import Track

_UNIX_SYSTEM_ID, _REGULAR_FILE_MODE = 3, 0o100644


def write_zip(path: Path, members: Mapping[str, bytes | memoryview], track: Track) -> None:
    # Deflate output differs between machines and barely shrinks coordinates, so use it only if needed.
    is_oversize = sum(map(len, members.values())) > track.advised_archive_bytes
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(members):
            info = zipfile.ZipInfo(name)  # dated 1980
            info.create_system, info.external_attr = _UNIX_SYSTEM_ID, _REGULAR_FILE_MODE << 16
            method = zipfile.ZIP_DEFLATED if is_oversize and name == PREDICTIONS else zipfile.ZIP_STORED
            archive.writestr(info, members[name], method, compresslevel=3)
