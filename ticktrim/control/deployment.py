"""Which model serves: the bundle's, one that the controller asks for, or the pinned one."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrim.bundle.manifest import Manifest, Rung
from ticktrim.bundle.store import Bundle
from ticktrim.control import gate
from ticktrim.control.journal import Journal
from ticktrim.control.state import Held, StateFolder, Summary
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
        self.held: Held | None = None
        self._stand_in: str | None = None  # the version that serves in place of `bundle`, if that is held
        self.ready: dict[str, Loaded] = {}  # what the controller may ask for, so that a step waits for nothing
        self._refused_pins: dict[str, str] = {}
        self._published: Summary | None = None

    async def load(self, onnx: bytes, version: str, bundle: Bundle | None = None) -> Loaded:
        """Checks the model on the windows of its `bundle`, by default the one in service."""
        if version == self.serving.model.version:
            return self.serving
        if version in self.ready:
            return self.ready[version]
        try:
            calibration = await asyncio.to_thread(lambda: (bundle or self.bundle).calibration)
            model = await self._loop.load(onnx, calibration)
        except InputError:
            raise
        except Exception as error:  # however a model fails, the answer is to refuse it
            raise InputError(f"{version} does not load ({type(error).__name__}: {error})") from None
        if model.version != version:
            raise InputError(f"the manifest names {version} for a model that is {model.version}: rerun compress")
        self._runtime.check_model(model)
        return Loaded(onnx, model)

    async def _find(self, version: str) -> Loaded:
        return await self.load(await asyncio.to_thread(find_model, version, self.bundle, self._state), version)

    @property
    def bundle_is_held(self) -> bool:
        """After a restart the held bundle is the only one there is, and an earlier model stands in for it."""
        return self._stand_in is not None

    @property
    def usual_version(self) -> str:
        """What serves while nothing is pinned and all is calm."""
        return self._stand_in or self.bundle.manifest.model.version

    async def prepare(self, bundle: Bundle, versions: list[str]) -> dict[str, Loaded]:
        return {
            version: await self.load(find_model(version, bundle, self._state), version, bundle) for version in versions
        }

    @property
    def unused(self) -> set[str]:
        """The loaded models that neither serve nor are on the ladder."""
        return self.ready.keys() - {self.serving.model.version, *rungs(self.bundle.manifest)}

    async def free_unused(self) -> None:
        for version in self.unused:
            del self.ready[version]
        await asyncio.to_thread(return_freed_memory)

    async def deploy(
        self, bundle: Bundle, versions: list[str], live_windows: Sequence[np.ndarray], released: str | None
    ) -> bool:
        """Makes `bundle` the one in service, unless the gate holds it. Returns whether it did."""
        self._runtime.check_signature(bundle.manifest.signature)
        self._runtime.check_ranges(bundle.manifest.input_low, bundle.manifest.input_high)
        ready = await self.prepare(bundle, versions)
        chosen = ready[bundle.manifest.model.version]
        version = chosen.model.version
        if version != released and (reason := await self._reason_to_hold(chosen.model, live_windows)):
            await self.hold(Held(version, reason, instead=self.usual_version))
            return False
        if self.pinned:
            await self._journal.record("hold", f"{version} of the new bundle waits for unpin")
        else:
            reason = "the operator released it" if version == released else "a new bundle is at the served path"
            await self.swap(chosen, "deploy", reason)
        self.bundle = bundle
        self.ready = ready
        self._stand_in = None
        await self.hold(None)
        return True

    async def _reason_to_hold(self, new: Model, live_windows: Sequence[np.ndarray]) -> str | None:
        if self.held and self.held.version == new.version:
            return self.held.reason  # only an operator ends a hold
        windows = list(live_windows)
        if len(windows) < gate.LEAST_LIVE_WINDOWS:
            calibration = await asyncio.to_thread(lambda: self.bundle.calibration)
            windows += list(calibration[: gate.WINDOWS - len(windows)])
        return await asyncio.to_thread(gate.reason_to_hold, new, self.serving.model, windows)

    async def hold(self, held: Held | None) -> None:
        """Begins a hold, or with None ends any."""
        if held and held.version == self.bundle.manifest.model.version != held.instead:
            self._stand_in = held.instead  # it outlasts this hold, if the next bundle is held too
        if held != self.held:
            self.held = held
            reason = f"{held.version} waits for `ticktrim release`, because {held.reason}" if held else None
            self._journal.flag("bundle_held", reason)
            if reason:
                await self._journal.record("hold", reason)

    async def swap(self, loaded: Loaded, action: str, reason: str, **evidence: Any) -> None:
        previous = self.serving.model.version
        # Stored first: whenever the process dies, every version that a reply named is on disk.
        await self._journal.store(
            self._state.keep, loaded.onnx, {previous, self.pinned, self.held and self.held.instead}
        )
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
                await self.swap(await self._find(self.usual_version), "unpin", "the operator lifted the pin")
            else:
                await self.swap(await self._find(version), "pin", "the operator pinned it")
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
            held=self.held,
            model=self._runtime.name,
        )
        if summary != self._published:
            self._published = summary
            await self._journal.store(self._state.write_summary, summary)
