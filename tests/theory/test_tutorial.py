import runpy
from pathlib import Path

import numpy as np
import pytest

TUTORIAL = Path(__file__).parents[2] / "examples" / "tutorial.py"


def test_tutorial_values_match_its_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(TUTORIAL))
    assert len(list(tmp_path.glob("tutorial-figures/*.png"))) == 3
    optimum = names["fw"].lp_bound(names["grid"]).lower_bound
    assert optimum < names["energies"].min() - 0.01
    for run in names["runs"].values():
        assert run.lower_bound == pytest.approx(optimum, abs=1e-5)
    assert names["bracket"].lower < names["log_z"] < names["bracket"].upper
    last = {name: [r.marginals[0, 1] for r in path[-2:]] for name, path in names["paths"].items()}
    np.testing.assert_allclose(last["Together, parallel"], [0.967492, 0.009681], atol=1e-3)
    np.testing.assert_allclose(last["One at a time"], 0.967492, atol=1e-5)
