import pickle

import numpy as np
from numpy.testing import assert_array_equal

import fieldwise as fw
from fieldwise.dense.backends.filter_cache import FilterCache
from fieldwise.dense.backends.numba.backend import NumbaBackend


class SizedFilter:
    def __init__(self, nbytes):
        self.nbytes = nbytes


def test_cache_evicts_least_recently_used_filters_by_count_and_bytes():
    cache, created = FilterCache(max_count=3, max_bytes=10), []
    for size in (1, 2, 3, 1, 4, 1, 2, 11, 11, 2, 9, 2):
        cache.get_or_create(size, lambda size=size: created.append(size) or SizedFilter(size))
    assert created == [1, 2, 3, 4, 2, 11, 11, 9, 2]


def test_dense_crf_builds_each_lattice_once_and_pickles_without_them(monkeypatch):
    rng, calls, create_filter = np.random.default_rng(0), [], NumbaBackend.create_filter
    terms = [fw.Smoothness(2, 1), fw.Appearance(9, 30, 2)]
    image = rng.integers(0, 256, (20, 30, 3), np.uint8)
    crf = fw.DenseCRF(rng.normal(size=(20, 30, 4)), terms, image=image)
    monkeypatch.setattr(
        NumbaBackend, "create_filter", lambda *args: calls.append(args) or create_filter(*args)
    )
    size_before = len(pickle.dumps(crf))
    expected = fw.mean_field(crf, threads=1).marginals
    assert_array_equal(fw.mean_field(crf, threads=2).marginals, expected)
    assert len(calls) == len(terms)
    assert len(pickle.dumps(crf)) < 1.05 * size_before
    assert_array_equal(fw.mean_field(pickle.loads(pickle.dumps(crf))).marginals, expected)
