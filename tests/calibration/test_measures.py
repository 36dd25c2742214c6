import numpy as np
import pytest

from ptq.calibration import Histogram, Moments, Peaks, Products, Range, Reaches

RNG = np.random.default_rng(0)
SAMPLES = [
    (RNG.standard_normal((2, 9, 12)) * size * (RNG.random((2, 9, 12)) < 0.7)).astype(np.float32)
    for size in (1, 0, 0.01, 3000, 5, 1e-12)
]


def measured(kind, samples):
    measure = kind()
    for sample in samples:
        measure.add(sample)
    measure.finish()
    return measure


@pytest.mark.parametrize("kind", [Range, Histogram, Peaks, Reaches, Moments, Products])
def test_any_split_and_order_gives_the_same(kind):
    whole, merged = measured(kind, SAMPLES), measured(kind, SAMPLES[:0:-2])
    merged.merge(measured(kind, SAMPLES[::2]))
    for name, value in vars(whole).items():
        if kind in (Moments, Products):
            np.testing.assert_allclose(getattr(merged, name), value, rtol=1e-4)
        else:
            np.testing.assert_array_equal(getattr(merged, name), value)


def test_histogram_counts_as_numpy_does():
    histogram, values = measured(Histogram, SAMPLES), np.ravel(SAMPLES)
    assert histogram.zeros == np.count_nonzero(values == 0)
    np.testing.assert_array_equal(
        histogram.counts, np.histogram(values[values != 0], histogram.edges)[0]
    )


@pytest.mark.parametrize(
    ("values", "has_outliers"),
    [
        ([0.5, -3, -1e4], True),
        ([1, -np.inf], True),
        ([0, -1e9], False),
        (np.geomspace(1e-3, 1e9, 50), False),
        ([1e-6, 300], False),
    ],
)
def test_fillers_stand_apart_from_other_values(values, has_outliers):
    assert measured(Range, [np.float32(values)]).has_outliers == has_outliers
