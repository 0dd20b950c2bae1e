import numpy as np
import pytest

from fieldwise.core.jit import kernel, static
from fieldwise.core.jit import vector as v

VECTOR_TYPES = [
    (np.float32, 2),
    (np.float32, 24),
    (np.float64, 16),
    (np.int16, 32),
    (np.uint64, 21),
]


def create_operands(dtype, lanes):
    low = 0 if np.dtype(dtype).kind == "u" else -20
    return np.random.default_rng(lanes).integers(low, 20, (2, lanes)).astype(dtype)


@kernel
def apply_operations(inputs, out, reduced, lanes):
    a, b = v.load(inputs, 0, lanes), v.load(inputs, (1, 0), lanes)
    v.store(out, (0, 0), a + b * 3 - 1)
    v.store(out, (1, 0), v.minimum(a, b))
    v.store(out, (2, 0), v.maximum(a, 5))
    v.store(out, (3, 0), v.where((a < b) & ~(a == 3) | (b >= 15), a, 7))
    v.store(out, (4, 0), v.astype(v.lane_indices(lanes), out) + v.full(lanes, 2, out))
    v.store(out, (5, 0), v.gather(inputs, v.lane_indices(lanes) * 2))
    reduced[0], reduced[1], reduced[2] = v.reduce_sum(a), v.reduce_min(a), v.reduce_max(a)
    reduced[3], reduced[4], reduced[5] = a[1], v.any_lane(a > 50), v.any_lane(a != b)


@pytest.mark.parametrize(("dtype", "lanes"), VECTOR_TYPES)
def test_operations_agree_with_numpy(dtype, lanes):
    a, b = inputs = create_operands(dtype, lanes)
    out, reduced = np.zeros((6, lanes), dtype), np.zeros(6, dtype)
    apply_operations(inputs, out, reduced, static(lanes))
    expected = [
        a + b * 3 - 1,
        np.minimum(a, b),
        np.maximum(a, 5),
        np.where((a < b) & (a != 3) | (b >= 15), a, 7),
        np.arange(lanes) + 2,
        inputs.ravel()[::2],
    ]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(reduced, [a.sum(), a.min(), a.max(), a[1], 0, 1])


@kernel
def rearrange(inputs, out):
    scratch = v.local_array(2, 8, inputs)
    a, b = v.load(inputs, 0, 8), v.load(inputs, 8, 8)
    v.store(scratch, 0, v.shuffle(a, b, v.lane_indices(8) + 3))
    v.store(scratch, 8, abs(-a) >> 1)
    v.prefetch(inputs, 10**6)
    for index in range(16):
        v.put(out, index, v.get(scratch, index))


def test_shuffle_picks_from_both_vectors():
    inputs = create_operands(np.int32, 8)
    out = np.zeros_like(inputs)
    rearrange(inputs, out)
    np.testing.assert_array_equal(out, [inputs.ravel()[3:11], abs(inputs[0]) >> 1])


@kernel
def compute_exp_and_log(x, exps, logs):
    for start in range(0, x.size, 16):
        values = v.load(x, start, 16)
        v.store(exps, start, v.exp(values))
        v.store(logs, start, v.log(abs(values)))


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 4e-7), (np.float64, 1e-15)])
def test_exp_and_log_are_accurate(dtype, error):
    x = np.linspace(-10, 10, 16_000, dtype=dtype)
    exps, logs = np.empty_like(x), np.empty_like(x)
    compute_exp_and_log(x, exps, logs)
    np.testing.assert_allclose(exps, np.exp(x, dtype=float), rtol=error)
    np.testing.assert_allclose(logs, np.log(abs(x), dtype=float), rtol=error)


def test_exp_is_exact_at_zero_and_minus_infinity():
    x = np.tile(np.float32([0, -np.inf, -1e30, -100]), 4)
    exps = np.empty_like(x)
    compute_exp_and_log(x, exps, np.empty_like(x))
    np.testing.assert_array_equal(exps[:4], [1, 0, 0, 0])


@kernel
def divide_and_search(values, threshold):
    vector = v.load(values, 0, 8)
    v.store(values, 0, vector // 3)
    return v.find_first_lane(vector > threshold)


@pytest.mark.parametrize(("threshold", "lane"), [(-9, 0), (1, 4), (100, 8)])
def test_division_truncates_and_find_first_lane_counts_lanes(threshold, lane):
    values = np.int32([-7, -3, -1, 0, 2, 3, 1, 100])
    assert divide_and_search(values, threshold) == lane
    assert values.tolist() == [-2, -1, 0, 0, 0, 1, 0, 33]


def test_kernel_names_the_variable_that_disables_compilation(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.raises(ValueError, match="NUMBA_DISABLE_JIT"):
        kernel(lambda: None)()
