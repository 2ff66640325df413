import os
import tempfile

import pytest

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests neither read nor fill the user's caches.
_scratch = tempfile.TemporaryDirectory(prefix="hf-cbamr-tests-")
for _name in ("HF_CBAMR_CACHE", "HF_HOME"):
    os.environ[_name] = os.path.join(_scratch.name, _name)


def pytest_collection_modifyitems(items):
    if not os.environ.get("HF_CBAMR_DATA"):
        for item in items:
            if item.get_closest_marker("real_data"):
                item.add_marker(pytest.mark.skip(reason="set HF_CBAMR_DATA to run the tests on real data"))
