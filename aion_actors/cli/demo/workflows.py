"""A SHA-256 manifest of a folder. Kill the program anywhere, and it carries on."""

import hashlib
from pathlib import Path

import aion_actors as aion
from aion_actors.cli.demo import files


@aion.activity(retry=aion.Retry(attempts=3, initial="50ms"))
def hash_file(path: str) -> str:
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    aion.current_activity().deps.count(path)  # So that the demo can show what ran twice.
    return digest


@aion.workflow
async def hash_directory(ctx: aion.Context, paths: list[str]) -> dict[str, str]:
    digests = await ctx.map(hash_file, paths, limit=8, return_exceptions=True)
    return {path: each for path, each in zip(paths, digests, strict=True) if isinstance(each, str)}


class Manifest(aion.Workflow):
    done = 0
    awaiting_approval = False

    async def run(self, ctx: aion.Context, folder: str, skip: list[str], output: str) -> int:
        directories = await ctx.run(files.list_directories, folder, skip)
        digests: dict[str, str] = {}

        def collect(index: int, hashed: dict[str, str]) -> None:
            self.done += len(directories[index])
            digests.update(hashed)

        await ctx.map(hash_directory, directories, limit=4, on_result=collect)
        self.awaiting_approval = True
        await ctx.receive("approve", timeout="1h")
        await ctx.run(files.write_manifest, output, digests)
        return len(digests)

    @aion.query
    def progress(self) -> tuple[int, bool]:
        return self.done, self.awaiting_approval
