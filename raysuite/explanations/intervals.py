"""95% confidence intervals."""

import numpy as np
from scipy.special import ndtri, stdtrit

ERROR_RATE = 0.05


def compute_wilson_interval(
    success_counts: np.ndarray, sample_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper 95% Wilson bounds of `success_counts / sample_sizes`."""
    z_squared = ndtri(1 - ERROR_RATE / 2) ** 2
    center = (success_counts + z_squared / 2) / (sample_sizes + z_squared)
    margin = np.sqrt(
        z_squared
        * (success_counts * (1 - success_counts / sample_sizes.clip(min=1)) + z_squared / 4)
    )
    half_width = margin / (sample_sizes + z_squared)
    return (center - half_width).clip(0), (center + half_width).clip(0, 1)


def compute_mean_difference_interval(
    differences: np.ndarray, error_rate: float = ERROR_RATE
) -> tuple[float, float, float]:
    """Return the mean of paired probability differences and its Student's t bounds.

    The confidence level is 1 - `error_rate`. The bounds are clipped to [-1, 1], and a single
    difference gives that whole range.
    """
    mean, sample_size = float(differences.mean()), len(differences)
    margin = (
        stdtrit(sample_size - 1, 1 - error_rate / 2) * differences.std(ddof=1) / sample_size**0.5
        if sample_size > 1
        else 2
    )
    return mean, float(max(mean - margin, -1)), float(min(mean + margin, 1))
