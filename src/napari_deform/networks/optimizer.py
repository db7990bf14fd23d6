"""The training loop and its optimisers.

Hidden weight matrices use orthogonalised momentum (Muon), which needs far fewer samples than Adam. All other
weights use Adam. Both are implemented here because importing `torch.optim` takes two seconds.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import torch
from torch import Tensor

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.threads import count_threads
from napari_deform.networks.devices import limit_threads

MUON_LEARNING_RATE = 0.03
ADAM_LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.05
WARMUP_STEPS = 20
NEWTON_SCHULZ_STEPS = 4
MICRO_BATCH_COUNT = 2
MAX_MICRO_BATCH_THREADS = 8  # the operations are too small to divide further


def optimize_weights(
    muon_weights: Sequence[Tensor],
    adam_weights: Sequence[Tensor],
    loss_functions: Sequence[Callable[[], Tensor]],
    step_count: int,
    muon_learning_rate: float = MUON_LEARNING_RATE,
    adam_learning_rate: float = ADAM_LEARNING_RATE,
    progress: Progress = NO_PROGRESS,
) -> None:
    """Update `muon_weights` and `adam_weights` in place for `step_count` steps.

    Each of `loss_functions` samples one micro-batch and returns its loss. They run in parallel, each on its
    share of the cores. For networks this small, that is faster than using all for each operation.
    """
    device = adam_weights[0].device
    worker_count = 1 if device.type == "mps" else len(loss_functions)  # Apple's GPU allows only one thread
    thread_count = min(max(count_threads() // worker_count, 1), MAX_MICRO_BATCH_THREADS)
    indices_by_size = sorted(range(len(muon_weights)), key=lambda index: -muon_weights[index].numel())
    momenta = [torch.zeros_like(weight) for weight in muon_weights]
    adam = _Adam(adam_weights)

    def compute_gradients(loss_function: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        with limit_threads(thread_count):
            return torch.autograd.grad(loss_function(), [*muon_weights, *adam_weights])

    def update_weights(gradients: list[tuple[Tensor, ...]], lr_factor: float, worker_index: int) -> None:
        """Update one worker's weights from the `gradients` of all micro-batches."""
        with limit_threads(thread_count), torch.no_grad():
            for index in indices_by_size[worker_index::worker_count]:
                gradient = reduce(torch.add, (batch_gradients[index] for batch_gradients in gradients))
                _apply_muon_step(
                    muon_weights[index], momenta[index], gradient, lr_factor * muon_learning_rate
                )
            if worker_index == worker_count - 1:  # the last worker has the smallest matrices
                vectors = (
                    _concatenate_flat(batch_gradients[len(muon_weights) :]) for batch_gradients in gradients
                )
                adam.apply_step(reduce(torch.add, vectors), lr_factor * adam_learning_rate)

    with ThreadPoolExecutor(worker_count) as executor:
        for step in range(step_count):
            lr_factor = _compute_lr_factor(step, step_count)
            gradients = list(executor.map(compute_gradients, loss_functions))
            list(executor.map(partial(update_weights, gradients, lr_factor), range(worker_count)))
            if step % 10 == 0:
                progress.report(step / step_count)


def _compute_lr_factor(step: int, step_count: int) -> float:
    """Return the learning-rate schedule's factor: a linear warm-up, a plateau at 1, then a linear decay."""
    warmup = (step + 1) / min(WARMUP_STEPS, step_count / 5)
    decay = 1.5 * (1 - step / step_count)
    return min(1, warmup, decay)


def _concatenate_flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _apply_muon_step(weight: Tensor, momentum: Tensor, gradient: Tensor, learning_rate: float) -> None:
    momentum.lerp_(gradient, 0.1)
    nesterov_update = gradient.lerp_(momentum, 0.9)
    nesterov_update = nesterov_update.movedim(1, -1)  # the memory order of channels-last kernels
    orthogonal = orthogonalize_matrix(nesterov_update.flatten(1))
    direction = orthogonal.reshape(nesterov_update.shape).movedim(-1, 1)
    weight.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(direction, alpha=learning_rate)


class _Adam:
    """Adam on all weights as one flat vector, which saves hundreds of tiny operations."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self.sizes = [weight.numel() for weight in weights]
        self.step_count = 0
        self.first_moment, self.second_moment = weights[0].new_zeros(2, sum(self.sizes))

    def apply_step(self, gradient: Tensor, learning_rate: float) -> None:
        self.step_count += 1
        self.first_moment.lerp_(gradient, 0.1)
        self.second_moment.lerp_(gradient.square(), 0.01)
        gradient_rms = (self.second_moment / (1 - 0.99**self.step_count)).sqrt()
        updates = learning_rate * self.first_moment / (gradient_rms + 1e-8)
        for weight, update in zip(self.weights, updates.split(self.sizes), strict=True):
            weight.sub_(update.view(weight.shape))


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    # Each iteration multiplies `matrix` by a polynomial of its Gram matrix. That is far smaller, so
    # the polynomials are accumulated there.
    polynomial = _compute_polynomial(gram)
    transform = polynomial
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = _compute_polynomial(gram)
        transform = polynomial @ transform
    return transform @ matrix


def _compute_polynomial(gram: Tensor) -> Tensor:
    polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    polynomial.diagonal().add_(3.4445)
    return polynomial
