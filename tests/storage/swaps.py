"""Stage and publish the files of a real build again, with no tokenizing."""

import hashlib
import json
from pathlib import Path

from tokenmill.format.output import Output
from tokenmill.packing.publish import swap_in
from tokenmill.storage.location import Location
from tokenmill.storage.staging import staging_folder
from tokenmill.storage.writer import FileWriter

RELEASED = Path(__file__).parents[1] / "released" / "build"


class Edition:
    """The released build, with `tokens` copies of one id for its training tokens."""

    def __init__(self, id, tokens=500, without=()):
        self.manifest = json.loads((RELEASED / "manifest.json").read_text())
        self.files = {name: (RELEASED / name).read_bytes() for name in self.manifest["files"] if name not in without}
        self.files["train.bin"] = id.to_bytes(2, "little") * tokens
        self.manifest["files"] = {
            name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in self.files.items()
        }
        shard = {"file": "train.bin", "tokens": tokens, "sha256": self.manifest["files"]["train.bin"]["sha256"]}
        train = self.manifest["splits"]["train"]
        train.update(tokens=tokens, shards=[shard], spans=[train["spans"][0] | {"start": 0, "end": tokens}])
        self.id = self.fingerprint = f"{id:032}"
        self.manifest.update(id=self.id, fingerprint=self.fingerprint)

    def publish(self, url):
        output = output_at(url)
        with staging_folder(output.root) as staging:
            for name, data in self.files.items():
                with FileWriter(staging / name) as writer:
                    writer.write(data)
            return swap_in(output, {name: staging / name for name in self.files}, self.manifest)

    def is_all_there_is(self, url):
        folder = Location.of(url)
        found = {name: (folder / name).read() for name in folder.files_below()}
        return json.loads(found.pop("manifest.json")) == self.manifest and found == self.files


def output_at(url):
    return Output.of(str(url), ".", overwrite=False, smoke=False)


def uploads(s3, s3_server):
    return s3_server.fs.call_s3("list_multipart_uploads", Bucket="tests", Prefix=s3.split("/")[-1]).get("Uploads", [])
