import subprocess

import pytest

from tests.engine import networks
from ticktrim.c_library.export import export


@pytest.fixture(scope="session")
def model():
    return networks.model_of(networks.deeplob_like())


@pytest.fixture(scope="session")
def library(model, tmp_path_factory):
    """An export with its examples built. The tests of other models give it another program, and never relink."""
    folder = tmp_path_factory.mktemp("export") / "library"
    export(model, folder)
    flags = "CFLAGS=-std=c99 -pedantic -Wall -Wextra -Werror"
    subprocess.run(["make", "-C", folder, "example", "example-shared", flags], check=True)
    return folder
