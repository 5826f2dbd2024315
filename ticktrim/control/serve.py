"""Serving what is at a path: an ONNX file as it is, or a bundle under the control loop."""

import logging
from collections.abc import Callable

from ticktrim.bundle.store import read_bundle
from ticktrim.control.loop import ControlLoop, Settings
from ticktrim.errors import InputError
from ticktrim.graph.options import NO_OPTIONS, ModelOptions
from ticktrim.graph.source import read_model
from ticktrim.server.run import Options, Ready, serve


def serve_path(
    settings: Settings, options: Options, announce: Callable[[Ready], None], model_options: ModelOptions = NO_OPTIONS
) -> None:
    """Returns after SIGTERM or SIGINT."""
    options.endpoints.check()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ticktrim").setLevel(logging.INFO)
    if settings.path.is_dir():
        bundle = read_bundle(settings.path)
        model_options.check_stored(bundle.manifest.signature)
        control = ControlLoop(bundle, settings, options)
        serve(control.first_model, control.name, options, control, announce)
    elif settings.prometheus or settings.state:
        raise InputError("--prometheus and --state need a bundle: serve one that compress wrote, or drop them")
    else:
        serve(read_model(settings.path, model_options), settings.path.stem, options, None, announce)
