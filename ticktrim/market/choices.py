"""What the user, a roles file or a model has settled about the data."""

import re
from pathlib import Path

import msgspec

from ticktrim.errors import InputError


class Choices(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The values of --columns, --features and --encoding. A roles file holds the same three as TOML."""

    columns: dict[str, str] = {}
    features: tuple[str, ...] = ()
    encoding: str | None = None

    def renamed(self, name: str) -> str | None:
        """The new name or the role that --columns gives a column. The most specific entry wins, then the last."""
        found = {theirs: match for theirs in self.columns if (match := matches(theirs, name))}
        best = max(reversed(found), key=lambda theirs: ("*" not in theirs, len(theirs)), default=None)
        return best and self.columns[best].replace("*", "".join(found[best].groups()))


def read_choices(path: Path) -> Choices:
    try:
        return msgspec.toml.decode(path.read_bytes(), type=Choices)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is no roles file ({error}): write TOML with features, encoding, [columns]") from None


def matches(pattern: str, name: str) -> re.Match[str] | None:
    """Whether a name, in which * stands for any text, applies to a column."""
    return re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), name.strip(), re.IGNORECASE)
