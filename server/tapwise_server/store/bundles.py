"""Bundles into the store, and out of it."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from tapwise_export.bundle import Bundle
from tapwise_export.compiler import keys, shapes
from tapwise_export.errors import BundleError
from tapwise_export.format import archive, storage
from tapwise_export.format.manifest import GRAPH, Manifest
from tapwise_export.media.processing import Processing
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.errors import UnsupportedError
from tapwise_lowering.interpreter import check_supported
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.rules.stablehlo import check_calls
from tapwise_server.errors import DamagedError, ServingError
from tapwise_server.store.revision import settle
from tapwise_server.store.store import Store
from tapwise_server.store.versions import Version, check_name, stored_name

_FETCHES_AT_ONCE = 4


class Outline(NamedTuple):
    """A version without its tensors."""

    manifest: Manifest
    graph: Graph
    processing_spec: ProcessingSpec | None


class Bundles:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._outline = lru_cache(maxsize=64)(self._read_outline)

    def publish(
        self,
        name: str,
        folder: Path,
        declared: Sequence[shapes.Declared] = (),
        *,
        parent: int | None = None,
        job: str | None = None,
        fence: sa.Executable | None = None,
        reuse: bool = False,
        candidate: bool = False,
        alongside: Callable[[sa.Connection, Version, Manifest], object] = lambda *_: None,
    ) -> Version:
        """Check a scratch folder as a bundle, and make it a version.

        A `job` publishes only if its query `fence` finds a row.
        The model's bare name does not mean a `candidate` until that is promoted.
        `alongside` runs in the transaction that makes a new version, so it must not call the store.
        """
        check_name(name)
        try:
            bundle = Bundle(folder)
            check_contents(bundle)
        except BundleError as error:  # its paths mean nothing to whoever sent it
            raise BundleError(
                str(error).replace(f"{folder}/", "").replace(str(folder), "the upload")
            ) from None
        digests = {**bundle.manifest.files, archive.MANIFEST: storage.digest(folder / archive.MANIFEST)}
        fields = {
            "model": name,
            "digest": digests[archive.MANIFEST],
            "graph": keys.graph_key(bundle.graph),
            "files": digests,
            "size_bytes": sum((folder / path).stat().st_size for path in digests),
            "sample_sizes": bundle.sample_sizes,
            "shapes": shapes.resolve(bundle.graph, bundle.sample_sizes, declared),
            "parent": parent,
            "job": job,
        }
        sources = {stored_name(digest): folder / path for path, digest in digests.items()}
        with self._store.files.adding(sources) as (connection, keep):
            version, is_new = self._store.registry.add(connection, fields, keep, reuse, candidate)
            if is_new:
                if fence is not None:
                    connection.execute(fence).one()
                alongside(connection, version, bundle.manifest)
        if is_new:
            settle(self._store.database)
        return version

    def whole(self, name: str, bundle: Bundle) -> Version | None:
        """The model's version with this content, unless its stored files need mending."""
        if version := self._store.registry.with_digest(name, storage.digest(bundle.path / archive.MANIFEST)):
            with suppress(ServingError), self.opened(version) as stored:
                check_contents(stored)
                return version
        return None

    def outline(self, version: Version) -> Outline:
        with _stored(version):
            return self._outline(version.digest, tuple(version.sample_sizes.items()))

    def require_xla(self, version: Version, done: str) -> None:
        if not self.outline(version).manifest.is_compiled:
            raise UnsupportedError(f"{version} was exported for ONNX Runtime, so it cannot be {done}")

    def train_graph(self, version: Version) -> Graph | None:
        name = self.outline(version).manifest.train_graph
        with _stored(version):
            return None if name is None else Graph.from_json(self._read_json(version.file(name)))

    @contextmanager
    def opened(self, version: Version) -> Iterator[Bundle]:
        with self._store.scratch.folder(f"a copy of {version}") as folder:
            files = self._store.files

            def fetch(path: str) -> None:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                # `Bundle` checks the others against the manifest's hashes.
                (files if path == archive.MANIFEST else files.backend).fetch(
                    version.file(path), folder / path
                )

            with _stored(version), ThreadPoolExecutor(_FETCHES_AT_ONCE) as threads:
                list(threads.map(fetch, version.files))
                bundle = Bundle(folder)
            yield bundle

    def zipped(self, version: Version) -> Iterator[bytes]:
        """Every file is checked before the first chunk comes."""
        with self.opened(version) as bundle:
            yield from archive.zipped((path, archive.chunks_of(bundle.path / path)) for path in version.files)

    def _read_outline(self, digest: str, sample_sizes: tuple[tuple[str, int], ...]) -> Outline:
        manifest = Manifest.from_json(self._read_json(stored_name(digest)))
        graph = Graph.from_json(self._read_json(stored_name(manifest.files[GRAPH])))
        if manifest.processing is None:
            return Outline(manifest, graph, None)
        processing = Processing.from_json(manifest.processing)
        return Outline(manifest, graph, ProcessingSpec.of(processing, graph, dict(sample_sizes)))

    def _read_json(self, name: str) -> Any:
        return json.loads(self._store.files.read(name))


def check_contents(bundle: Bundle) -> None:
    """Nothing in it may reach outside it, and every op needs a rule."""
    if not bundle.manifest.is_compiled:
        from tapwise_export.format.onnx.bundled import check_files  # slow to import

        check_files(bundle.path, bundle.manifest.files)
        return
    for graph in (bundle.graph, *([bundle.train_graph] if bundle.manifest.train_graph else [])):
        check_supported(graph.nodes)
        check_calls(graph.nodes)


@contextmanager
def _stored(version: Version) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, BundleError, DamagedError) as error:
        raise DamagedError(
            f"the stored files of {version} are missing or damaged ({error}). Check that every process has "
            "the same TAPWISE_STORE_URL. Pushing the same bundle again mends them."
        ) from None
