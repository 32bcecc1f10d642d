"""Archives of members that are given as names and contents."""

import io
import tarfile
import zipfile

import pyarrow as pa

from tests.support.project import jsonl


def _content(data):
    return data.encode() if isinstance(data, str) else data if isinstance(data, bytes) else jsonl(data)


def tar(members, codec="", **options):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=f"w:{codec}", **options) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            header.size = len(data := _content(data))
            archive.addfile(header, io.BytesIO(data))
    return sink.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, _content(data))
    return sink.getvalue()


ARCHIVES = {
    "a.tar": tar,
    "a.tar.gz": lambda members: tar(members, "gz"),
    "a.TGZ": lambda members: tar(members, "gz", format=tarfile.GNU_FORMAT),
    "a.tar.xz": lambda members: tar(members, "xz", preset=0),
    "a.tar.bz2": lambda members: tar(members, "bz2"),
    "a.tar.zst": lambda members: pa.compress(tar(members), "zstd", asbytes=True),
    "gzip-inside.tar": lambda members: tar(members, "gz"),
    "unpacked-by-a-browser.tar.gz": tar,
    "a.zip": zipped,
    "stored.zip": lambda members: zipped(members, zipfile.ZIP_STORED),
    "bzip2.zip": lambda members: zipped(members, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda members: zipped(members, zipfile.ZIP_LZMA),
}
