import pytest

from tests.support.hub import hub  # noqa: F401 (a fixture)


@pytest.fixture
def folder_of(tmp_path):
    """Makes a folder of files, each of which holds its own name."""

    def make(*names, at="models"):
        for name in names:
            (tmp_path / at / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / at / name).write_text(name)
        return tmp_path / at

    return make


@pytest.fixture(params=["folder", "repository"])
def place_of(request, folder_of, hub):  # noqa: F811
    """Makes a reference to a place with those files: once a folder, once a Hub repository."""

    def make(*names):
        hub.add("owner/repo", folder := folder_of(*names))
        return str(folder) if request.param == "folder" else "owner/repo"

    return make
