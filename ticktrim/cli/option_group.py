"""Options that several commands share, and take as one value."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def option_group(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """A decorator. It shows typer the parameters of `build` in place of the command's keyword parameter `name`."""
    shared = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command).parameters)
        del own[name]

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{option: arguments.pop(option) for option in shared})
            command(**arguments, **{name: value})

        parameters = [*own.values(), *(option.replace(kind=option.KEYWORD_ONLY) for option in shared.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
