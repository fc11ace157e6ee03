import gc
import os
import shutil
import tempfile
from functools import partial

# The tests run two at a time, and a second thread would only take the other's core. torch reads these on import.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# By default Python walks the libraries' million objects again and again.
gc.set_threshold(100_000)


def pytest_configure(config):
    """The process that only hands out tests need not import torch, for which all the others would wait."""
    if (hasattr(config, "workerinput") or config.option.dist == "no") and config.option.markexpr != "cuda":
        if config.option.markexpr != "weights":  # which alone uses the real hub's cache
            os.environ["HF_HUB_CACHE"] = tempfile.mkdtemp(prefix="hub-")
            config.add_cleanup(partial(shutil.rmtree, os.environ["HF_HUB_CACHE"]))
        os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="state-")
        config.add_cleanup(partial(shutil.rmtree, os.environ["XDG_STATE_HOME"]))
        config.pluginmanager.import_plugin("shared_fixtures")


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU may lack the libraries that the other tests import."""
    is_other = collection_path.is_file() and collection_path.name != "test_card.py"
    return (config.option.markexpr == "cuda" and is_other) or None


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_logfinish():
    """Every search collects garbage, and need not walk the libraries that earlier tests imported."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that neither process ends alone."""
    items.sort(
        key=lambda item: (
            item.path.stem not in ("test_cluster", "test_kills", "test_search", "test_cli", "test_export", "test_parts")
        )
    )
