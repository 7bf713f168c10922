"""Arithmetic on tall arrays of class scores, with a row for each sample."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy.linalg
from scipy import sparse
from threadpoolctl import ThreadpoolController

from coteach.auditing.matrix import LazyMatrix, Matrix
from coteach.auditing.scaling import MAX_SAMPLE_ROWS
from coteach.parallel import map_ordered

EPSILON = np.float32(1e-30)
# Products of smaller probabilities would be subnormal, which is slow.
MIN_PROBABILITY = np.float32(1e-14)
BLOCK_ROWS = 512  # A block's kernel fits in the CPU cache.
# Found once, here: a search of the loaded libraries can deadlock with an import on another thread.
_BLAS = ThreadpoolController().select(threading_layer="pthreads")


def iterate_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield the results in order, with one thread for each item. BLAS is limited to one thread,
    because its own threads slow down small products."""
    with _BLAS.limit(limits=1):
        yield from map_ordered(function, items)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    return list(iterate_parallel(function, items))


def list_blocks(stop: int, start: int = 0, size: int = BLOCK_ROWS) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def take_sample(rows: Matrix) -> np.ndarray:
    """Return at most `MAX_SAMPLE_ROWS` evenly spaced rows, to estimate a mean or a covariance."""
    return rows[:: 1 + len(rows) // MAX_SAMPLE_ROWS]


def sort_by_content(features: Matrix) -> np.ndarray:
    """Return the row indices in an order that depends on each row's values alone. Random draws
    over it are the same after files or classes are renamed."""
    direction = np.random.default_rng(0).standard_normal(features.shape[1])
    keys = [np.einsum("nd,d->n", features[b], direction) for b in list_blocks(len(features))]
    return np.argsort(np.concatenate(keys), kind="stable")


def rank_by_appearance(values: np.ndarray) -> np.ndarray:
    """Renumber `values` from 0, in the order of their first appearance."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(first.argsort().argsort()[inverse])


def sum_by_label(
    values: Matrix, labels: np.ndarray, class_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the sum of each label's rows, of the shape (classes, width). The label −1 is
    skipped."""
    if isinstance(values, LazyMatrix):
        total = np.zeros((class_count, values.shape[1]), np.float32)
        for start in range(0, len(values), MAX_SAMPLE_ROWS):
            block = slice(start, start + MAX_SAMPLE_ROWS)
            part = None if weights is None else weights[block]
            total += sum_by_label(values[block], labels[block], class_count, part)
        return total
    rows = np.flatnonzero(labels >= 0)
    entries = np.ones(len(rows), "f") if weights is None else weights[rows], (labels[rows], rows)
    return np.asarray(sparse.csr_array(entries, (class_count, len(labels))) @ values)


def softmax(logits: np.ndarray) -> np.ndarray:
    # With few classes, reductions are faster along contiguous columns.
    result = np.array(logits, order="F" if logits.shape[1] < 48 else "K")
    result -= result.max(1, keepdims=True)
    np.maximum(result, np.log(MIN_PROBABILITY), out=result)
    return normalise_rows(np.exp(result, out=result))


def normalise_rows(weights: np.ndarray) -> np.ndarray:
    """Scale each row, in place, to sum to one."""
    weights /= np.einsum("nc->n", weights)[:, None]
    return weights


def encode_one_hot(labels: np.ndarray, class_count: int) -> np.ndarray:
    """The label −1 gives all zeros."""
    return np.asarray(labels[:, None] == np.arange(class_count), np.float32)


def compute_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the negative squared distances, divided by their mean for standardised rows."""
    width = np.float32(first.shape[1])
    result = first @ (second.T / width)
    result -= np.einsum("nd,nd->n", first, first)[:, None] / (2 * width)
    result -= np.einsum("nd,nd->n", second, second) / (2 * width)
    return np.asarray(result)


def split_by_label(posterior: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log odds that each label is wrong, and the posterior given that it is. For the
    label −1, the odds are undefined and the posterior is unconditional."""
    rows, others = np.flatnonzero(labels >= 0), np.maximum(posterior, MIN_PROBABILITY)
    own = others[np.arange(len(labels)), labels]
    others[rows, labels[rows]] = 0
    return np.log(others.sum(1) / own), normalise_rows(others)


def join_by_label(p_wrong: np.ndarray, others: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Invert `split_by_label`, from probabilities instead of log odds."""
    rows, posterior = np.flatnonzero(labels >= 0), others.copy(order="K")
    posterior[rows] *= p_wrong[rows, None]
    posterior[rows, labels[rows]] = 1 - p_wrong[rows]
    return posterior


def compute_whitening(
    centred: np.ndarray, shrinkage: float, width: int | None = None
) -> np.ndarray:
    """Return a matrix that maps the covariance of the first `width` columns, plus `shrinkage`, to
    the identity, and ignores the other columns."""
    leading = centred[:, :width]
    covariance = leading.T @ leading / max(len(centred), 1)
    covariance[np.diag_indices_from(covariance)] += shrinkage
    return np.pad(invert_factor(covariance), [(0, centred.shape[1] - len(covariance)), (0, 0)])


def invert_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular W for which W Wᵀ inverts the positive definite `matrix`."""
    # One thread: SciPy has its own BLAS, whose idle threads would spin against NumPy's.
    with _BLAS.limit(limits=1):
        factor = scipy.linalg.cholesky(matrix, check_finite=False)
        return np.asarray(scipy.linalg.get_lapack_funcs("trtri", [factor])(factor)[0])


def normalise_norms(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + EPSILON))
