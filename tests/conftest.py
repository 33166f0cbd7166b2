import gc
import os
import zlib

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the cases of a test marked `sampled(n)`, one in n is quick. A case's name settles whether it is."""
    for item in items:
        mark = item.get_closest_marker("sampled")
        if mark and hasattr(item, "callspec") and zlib.crc32(item.name.encode()) % mark.args[0]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_frozen():
    """With three frameworks loaded, each full collection would take seconds."""
    gc.freeze()
