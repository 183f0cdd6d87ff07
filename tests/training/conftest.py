import pytest

from hazehawk_data.render import rendered_dataset
from support import write_visdrone


@pytest.fixture(scope="session")
def dataset():
    return rendered_dataset(2, size_wh=(480, 270))


@pytest.fixture(scope="session")
def folder(dataset, tmp_path_factory):
    return write_visdrone(tmp_path_factory.mktemp("set"), dataset)
