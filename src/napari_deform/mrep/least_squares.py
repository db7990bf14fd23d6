"""Residuals that each depend on a few dense points, and their Gauss-Newton equations."""

from dataclasses import dataclass

import numpy as np

from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array
from napari_deform.mrep.lattice import Lattice


@dataclass(frozen=True)
class Residuals:
    """Residuals, with their gradients with respect to the k dense points that each depends on."""

    values: Array  # (count,)
    point_indices: Array  # (count, k): rows of `MedialFigure.dense_points`
    gradients: Array  # (count, k, 3)


def build_normal_equations(lattice: Lattice, terms: list[Residuals]) -> tuple[Array, Array]:
    """Return JᵀJ as blocks (controls, controls, 3, 3), and Jᵀr (controls, 3).

    J is the Jacobian of the residuals r in `terms`, with respect to the control points of `lattice`.
    """
    basis = lattice.basis
    control_count = basis.shape[1]
    half_hessian = np.zeros((control_count, control_count, 3, 3))
    gradient = np.zeros((control_count, 3))
    for term in terms:
        _accumulate_normal_equations(
            half_hessian,
            gradient,
            np.ascontiguousarray(term.values),
            np.ascontiguousarray(term.point_indices),
            np.ascontiguousarray(term.gradients),
            basis.indptr,
            basis.indices,
            basis.data,
        )
    return half_hessian + half_hessian.transpose(1, 0, 3, 2), gradient


@compile_kernel(fastmath=True)
def _accumulate_normal_equations(
    half_hessian: Array,
    gradient: Array,
    values: Array,
    point_indices: Array,
    point_gradients: Array,
    basis_indptr: Array,
    basis_indices: Array,
    basis_data: Array,
) -> None:
    """Add to `gradient` and `half_hessian` in place. JᵀJ is `half_hessian` plus its transpose."""
    # One sparse row of J: `row[slot]` is the derivative with respect to control point `slot_controls[slot]`.
    control_slots = np.full(len(half_hessian), -1)
    slot_controls = np.empty(len(half_hessian), np.int64)
    row = np.empty((len(half_hessian), 3))
    for residual in range(len(values)):
        slot_count = 0
        for corner in range(point_indices.shape[1]):
            point = point_indices[residual, corner]
            for entry in range(basis_indptr[point], basis_indptr[point + 1]):
                control = basis_indices[entry]
                if control_slots[control] < 0:
                    control_slots[control] = slot_count
                    slot_controls[slot_count] = control
                    row[slot_count, 0] = 0
                    row[slot_count, 1] = 0
                    row[slot_count, 2] = 0
                    slot_count += 1
                slot = control_slots[control]
                for axis in range(3):
                    row[slot, axis] += basis_data[entry] * point_gradients[residual, corner, axis]
        for slot in range(slot_count):
            i = slot_controls[slot]
            by_x = row[slot, 0]
            by_y = row[slot, 1]
            by_z = row[slot, 2]
            control_slots[i] = -1
            for axis in range(3):
                gradient[i, axis] += values[residual] * row[slot, axis]
            for other_slot in range(slot + 1):
                j = slot_controls[other_slot]
                weight = 0.5 if slot == other_slot else 1.0
                for axis in range(3):
                    other_derivative = weight * row[other_slot, axis]
                    half_hessian[i, j, 0, axis] += by_x * other_derivative
                    half_hessian[i, j, 1, axis] += by_y * other_derivative
                    half_hessian[i, j, 2, axis] += by_z * other_derivative
