"""Which model serves: the bundle's, one that the controller asks for, or the pinned one."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ticktrim.bundle.manifest import Manifest, Rung
from ticktrim.bundle.store import Bundle
from ticktrim.control.journal import Journal
from ticktrim.control.state import StateFolder, Summary
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.system.garbage import return_freed_memory


@dataclass(frozen=True)
class Loaded:
    """A warmed model, and the file that it came from."""

    onnx: bytes
    model: Model


def rungs(manifest: Manifest) -> dict[str, Rung]:
    """By version, slowest first. The dense model may be on the ladder too."""
    return {rung.version: rung for rung in (manifest.dense, *manifest.ladder)}


def find_model(version: str, bundle: Bundle, state: StateFolder) -> bytes:
    rung = rungs(bundle.manifest).get(version)
    return bundle.files[rung.file] if rung else state.model(version)


class Deployment:
    """Every change is loaded and checked first, so one that is refused has changed nothing."""

    def __init__(self, loop: ServingLoop, state: StateFolder, journal: Journal, bundle: Bundle, first: Loaded) -> None:
        self._loop = loop
        self._runtime = loop.runtime
        self._state = state
        self._journal = journal
        self.bundle = bundle
        self.serving = first
        self.pinned: str | None = None
        self.ready: dict[str, Loaded] = {}  # what the controller may ask for, so that a step waits for nothing
        self._refused_pins: dict[str, str] = {}
        self._published: Summary | None = None

    async def load(self, onnx: bytes, version: str) -> Loaded:
        if version == self.serving.model.version:
            return self.serving
        if version in self.ready:
            return self.ready[version]
        try:
            model = await self._loop.load(onnx)
        except InputError:
            raise
        except Exception as error:  # however a model fails, the answer is to refuse it
            raise InputError(f"{version} does not load ({type(error).__name__}: {error})") from None
        if model.version != version:
            raise InputError(f"the manifest names {version} for a model that is {model.version}: rerun compress")
        self._runtime.check_signature(model.signature)
        return Loaded(onnx, model)

    async def prepare(self, bundle: Bundle, versions: list[str]) -> dict[str, Loaded]:
        return {version: await self.load(find_model(version, bundle, self._state), version) for version in versions}

    @property
    def unused(self) -> set[str]:
        """The loaded models that neither serve nor are on the ladder."""
        return self.ready.keys() - {self.serving.model.version, *rungs(self.bundle.manifest)}

    async def release(self) -> None:
        for version in self.unused:
            del self.ready[version]
        await asyncio.to_thread(return_freed_memory)

    async def deploy(self, bundle: Bundle, versions: list[str]) -> None:
        self._runtime.check_signature(bundle.manifest.signature)
        self._runtime.check_ranges(bundle.manifest.input_low, bundle.manifest.input_high)
        ready = await self.prepare(bundle, versions)
        chosen = ready[bundle.manifest.model.version]
        if self.pinned:
            await self._journal.record("hold", f"{chosen.model.version} of the new bundle waits for unpin")
        else:
            await self.swap(chosen, "deploy", "a new bundle is at the served path")
        self.bundle = bundle
        self.ready = ready

    async def swap(self, loaded: Loaded, action: str, reason: str, **evidence: Any) -> None:
        previous = self.serving.model.version
        # Stored first: whenever the process dies, every version that a reply named is on disk.
        await self._journal.store(self._state.keep, loaded.onnx, {previous, self.pinned})
        if loaded.model is not self.serving.model:
            await self._loop.swap(loaded.model)
            self.serving = loaded
            self._journal.fidelity = None
            self._journal.flag("fidelity_low", None)
            self._journal.swaps.labels(action).inc()
        await self._journal.record(action, reason, previous=previous, **evidence)

    async def follow_pin(self, version: str | None) -> bool:
        """Makes the state folder's pin hold. Returns whether it changed."""
        if (version or "") in self._refused_pins:
            return False
        self._refused_pins = {}
        self._journal.flag("pin_refused", None)
        if version == self.pinned:
            return False
        try:
            if version is None:
                await self.swap(self.ready[self.bundle.manifest.model.version], "unpin", "the operator lifted the pin")
            else:
                onnx = await asyncio.to_thread(find_model, version, self.bundle, self._state)
                await self.swap(await self.load(onnx, version), "pin", "the operator pinned it")
        except (InputError, OSError) as error:
            self._refused_pins = {version or "": str(error)}
            await self._journal.alert("pin_refused", f"cannot {f'pin {version}' if version else 'unpin'}: {error}")
            return False
        self.pinned = version
        return True

    async def publish(self, addresses: tuple[str, ...]) -> None:
        self._journal.pinned.set(bool(self.pinned))
        summary = Summary(
            addresses=addresses,
            pinned=self.pinned,
            ladder=tuple(rungs(self.bundle.manifest)),
            refused_pins=self._refused_pins,
        )
        if summary != self._published:
            self._published = summary
            await self._journal.store(self._state.write_summary, summary)
