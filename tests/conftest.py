import os
from unittest import mock

import pytest
from hypothesis import settings

# One thread per process: the tests run two at a time, and waiting OpenMP threads would starve each other.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """test_pipeline.py takes minutes, so it starts first while the other worker runs the remaining files."""
    items.sort(key=lambda item: item.path.name != "test_pipeline.py")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RCL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory, private_cache):
    """A directory of 48 small photos of several shapes, in three classes."""
    from tests.helpers import write_photos

    return write_photos(tmp_path_factory.mktemp("photos"), {"ant": 24, "bee": 16, "cat": 8})


@pytest.fixture(scope="session")
def images(photos):
    from rcl_core import index
    from rcl_core.data.store import load_images
    from rcl_core.preprocessing import Preprocessing

    return load_images(index(photos), Preprocessing(16))


@pytest.fixture(scope="session")
def finished_run(photos, tmp_path_factory):
    from rcl_core import pretrain
    from tests.helpers import TINY_SETTINGS

    return pretrain(photos, tmp_path_factory.mktemp("finished") / "run", TINY_SETTINGS)


@pytest.fixture(scope="module")
def skip_umap():
    """Replace UMAP, which compiles for a minute, by the first two features. test_pipeline.py runs the real one."""
    with mock.patch("rcl_core.study.evaluations.project_features", lambda features: features[:, :2]):
        yield
