import os

# Test processes run in parallel, and torch's threads would contend with each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.support.cli_fixtures"]
