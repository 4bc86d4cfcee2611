import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Set before anything imports the hub's client: no test may need a network or touch the user's cache.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["GEEP_CACHE"] = tempfile.mkdtemp(prefix="geep-tests-")
# Only tests that ask see the data. Under another name, it still reaches pytest's workers.
REAL_DATA = os.environ.setdefault("GEEP_TEST_DATA", os.environ.pop("GEEP_DATA", ""))

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def real_data(monkeypatch):
    if not REAL_DATA:
        pytest.skip("needs the public data sets under $GEEP_DATA")
    monkeypatch.setenv("GEEP_DATA", REAL_DATA)
    return Path(REAL_DATA)


@pytest.fixture
def jobs_file(tmp_path):
    path = tmp_path / "my {jobs}.txt"
    path.write_text("nurse\ntaxi driver\nC++ developer\n<b>$x$ {boss}\n")
    return path


def pytest_collection_finish():
    # Each run ends its phases with a garbage collection, which would otherwise traverse the imported libraries.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()
