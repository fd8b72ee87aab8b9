import pytest

from nccl_tuner_offline.formats.measured import read_files
from nccl_tuner_offline.formats.runs import Given


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "sweep"

    def saved(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.fixture(scope="module")
def read(saved):
    return lambda content, **given: read_files([saved(content)], Given(**given))
