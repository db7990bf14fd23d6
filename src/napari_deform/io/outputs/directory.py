"""An output directory, in which a command replaces only the files that it provably wrote.

Each set of files has a key, and a manifest with their hashes. New files are written to a staging directory,
and are moved in only when all are complete.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from napari_deform.core.errors import DeformError
from napari_deform.io.files import create_unique_directory, replace_file, wrap_write_errors, write_atomically

MANIFEST_DIRECTORY = ".finished"
RESULT_DIRECTORIES = (
    "masks",
    "contours",
    "surfaces",
    "models",
    "thumbnails",
    "uncertainty",
    "instances",
    "constraints",
    "structures",
    "documents",
)


class OutputManifest(BaseModel):
    """The record of one key's output files. The field names are its JSON keys."""

    hashes: dict[str, list[str]] = {}  # by relative path; a file that is being replaced has two valid hashes
    source: str = ""  # the input path
    made_from: list[str] = []
    rows: list[dict[str, Any]] = []  # of the report; empty while the files are being replaced
    details: list[dict[str, Any]] = []
    # Release 0.1.0 stored a list of the files, and one hash of them all.
    files: list[str] = []
    results: str = ""


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` has a manifest directory."""
    return (directory / MANIFEST_DIRECTORY).is_dir()


def hash_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 hex digest of the names and contents of the files that exist among `paths`."""
    hasher = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            hasher.update(path.name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()


def _compute_file_hashes(directory: Path, names: Iterable[str] | None = None) -> dict[str, list[str]]:
    """Return the manifest hashes of the files `names` in `directory`, or by default of all its files."""
    paths = directory.rglob("*") if names is None else (directory / name for name in names)
    return {path.relative_to(directory).as_posix(): [hash_files([path])] for path in paths if path.is_file()}


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest_directory = path / MANIFEST_DIRECTORY

    def list_manifest_keys(self) -> list[str]:
        """Return the sorted keys that have a manifest."""
        return sorted(path.name.removesuffix(".json") for path in self._manifest_directory.glob("*.json"))

    def read_manifest(self, key: str) -> OutputManifest:
        """Return the manifest of `key`, or an empty one if it is missing or corrupt."""
        try:
            manifest = OutputManifest.model_validate_json(self._get_manifest_path(key).read_bytes())
        except OSError, ValidationError:
            return OutputManifest()
        # A manifest of release 0.1.0 gets per-file hashes if its files are unchanged.
        if manifest.files and manifest.results == hash_files(self.path / name for name in manifest.files):
            stems = {Path(name).stem for name in manifest.files if not name.startswith("models/")}
            unlisted_names = [f"uncertainty/{stem}.npy" for stem in stems]
            manifest.hashes = _compute_file_hashes(self.path, [*manifest.files, *unlisted_names])
        return manifest

    def is_intact(self, manifest: OutputManifest) -> bool:
        """Return whether every file of `manifest` still has its recorded hash."""
        return all(hash_files([self.path / name]) in hashes for name, hashes in manifest.hashes.items())

    def check_writable(self, key: str, names: Iterable[str]) -> None:
        """Raise `DeformError` if a file in `names`, or of `key`, exists without a hash recorded for `key`."""
        manifest = self.read_manifest(key)
        # A full disk or a power failure can corrupt a manifest. It still proves that the files are outputs.
        if self._is_manifest_corrupt(key):
            return
        for name in (*names, *manifest.hashes):
            path = self.path / name
            if path.exists() and hash_files([path]) not in manifest.hashes.get(name, ()):
                raise DeformError(
                    f"{path}: this file was not written by napari-deform, or was edited since, so it will "
                    "not be replaced; move it, or choose another output directory"
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold a file lock that excludes other runs with the same output directory."""
        with wrap_write_errors(self.path):
            self._manifest_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self._manifest_directory / "lock"):
                yield

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a temporary directory for new files, on the same file system."""
        with self.lock():
            self._remove_stale_staging_directories()
            staging_directory = create_unique_directory(self._manifest_directory, "drafts-")
            # The system releases this lock if the process is killed, which marks the directory as stale.
            owner_lock = FileLock(staging_directory.with_suffix(".lock"))
            owner_lock.acquire()
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            owner_lock.release()
            staging_directory.with_suffix(".lock").unlink(missing_ok=True)

    def _remove_stale_staging_directories(self) -> None:
        for directory in self._manifest_directory.glob("drafts-*/"):
            lock_path = directory.with_suffix(".lock")
            with suppress(Timeout):
                with FileLock(lock_path, blocking=False):
                    shutil.rmtree(directory, ignore_errors=True)
                lock_path.unlink(missing_ok=True)

    def invalidate_outputs(self, key: str, staging_directory: Path) -> None:
        """Mark the outputs of `key` as incomplete, before `replace_outputs`.

        The manifest then has no report rows, and has the hashes of both the old files and those in
        `staging_directory`, so either may be overwritten after an interruption.
        """
        old_manifest = self.read_manifest(key)
        new_hashes = _compute_file_hashes(staging_directory)
        self.check_writable(key, new_hashes)
        combined_hashes = {
            name: [*old_manifest.hashes.get(name, ()), *new_hashes.get(name, ())]
            for name in old_manifest.hashes | new_hashes
        }
        self._write_manifest(key, OutputManifest(hashes=combined_hashes, source=old_manifest.source))

    def replace_outputs(self, key: str, staging_directory: Path, manifest: OutputManifest) -> None:
        """Replace the files of `key` with those in `staging_directory`, and store `manifest` for them."""
        new_hashes = _compute_file_hashes(staging_directory)
        for name in self.read_manifest(key).hashes.keys() - new_hashes.keys():
            (self.path / name).unlink(missing_ok=True)
        for name in new_hashes:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            replace_file(staging_directory / name, self.path / name)
        self._write_manifest(key, manifest.model_copy(update={"hashes": new_hashes}))

    @contextmanager
    def stage_outputs(self, key: str) -> Iterator[Path]:
        """Yield a staging directory, whose files replace those of `key` when the context exits."""
        with self.create_staging_directory() as staging_directory:
            yield staging_directory
            with self.lock():
                self.invalidate_outputs(key, staging_directory)
                self.replace_outputs(key, staging_directory, OutputManifest())

    def adopt_files(self, key: str, names: Iterable[str]) -> None:
        """Record the existing files `names` as the outputs of `key`."""
        self._write_manifest(key, OutputManifest(hashes=_compute_file_hashes(self.path, names)))

    def _get_manifest_path(self, key: str) -> Path:
        return self._manifest_directory / f"{key}.json"

    def _is_manifest_corrupt(self, key: str) -> bool:
        path = self._get_manifest_path(key)
        return path.exists() and self.read_manifest(key) == OutputManifest() and path.read_bytes() != b"{}"

    def _write_manifest(self, key: str, manifest: OutputManifest) -> None:
        with write_atomically(self._get_manifest_path(key)) as temp_path:
            temp_path.write_text(manifest.model_dump_json(exclude_defaults=True), "utf-8")
