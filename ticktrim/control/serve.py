"""Serving what is at each path: an ONNX file as it is, or a bundle under the control loop."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ticktrim.bundle.store import Bundle, read_bundle
from ticktrim.control.loop import ControlLoop, Settings
from ticktrim.control.state import LOCK
from ticktrim.errors import InputError
from ticktrim.graph.options import NO_OPTIONS, ModelOptions
from ticktrim.graph.source import read_model
from ticktrim.runtime.recording.records import Destination
from ticktrim.server.run import Options, Ready, ServedModel, serve


def serve_paths(
    each_models: Sequence[Settings],
    options: Options,
    announce: Callable[[Ready], None],
    model_options: ModelOptions = NO_OPTIONS,
    recording: Destination | None = None,
) -> None:
    """Returns after SIGTERM or SIGINT. Several models keep state and recordings in folders of their names."""
    options.endpoints.check()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ticktrim").setLevel(logging.INFO)
    sources = [_read(settings.path, model_options) for settings in each_models]
    names = [name for name, _ in sources]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two models are named {twice!r}: a name is that of the file or folder, so rename one")
    has_bundle = any(isinstance(source, Bundle) for _, source in sources)
    if not has_bundle and any(settings.prometheus or settings.state for settings in each_models):
        raise InputError("--prometheus and --state need a bundle: serve one that compress wrote, or drop them")

    models = []
    for index, settings in enumerate(each_models):
        name, source = sources[index]
        own_options = options
        own_recording = recording
        if len(sources) > 1:
            settings = replace(settings, state=settings.state and _state_inside(settings.state, name))
            own_options = replace(options, replica=f"{options.replica}-{index}")
            if recording:
                own_recording = Destination(recording.folder / name, recording.most_bytes // len(sources))
        if isinstance(source, Bundle):
            control = ControlLoop(source, settings, own_options)
            calibration = source.calibration
            models.append(
                ServedModel(control.first_model, name, control, own_recording, own_options.replica, calibration)
            )
        else:
            models.append(ServedModel(source, name, None, own_recording, own_options.replica))
    del sources, source  # or a bundle would stay in memory after the next had replaced it
    serve(models, options, announce)


def _read(path: Path, model_options: ModelOptions) -> tuple[str, Bundle | bytes]:
    """A model's name, and its bundle or its ONNX."""
    if not path.is_dir():
        return path.stem, read_model(path, model_options)
    bundle = read_bundle(path)
    model_options.check_stored(bundle.manifest.signature)
    return bundle.name, bundle


def _state_inside(state: Path, name: str) -> Path:
    if (state / LOCK).exists():  # it may hold a pin
        raise InputError(f"{state} is one model's state: move its files into a folder of that model's name inside it")
    return state / name
