import pytest

from testkit import bundles


@pytest.fixture
def bundle(tmp_path):
    """A bundle's path and its manifest."""
    return tmp_path / "bundle", bundles.write(tmp_path / "bundle")
