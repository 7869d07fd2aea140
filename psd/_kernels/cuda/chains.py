"""Launches of the kernels that serve an RBM's training."""

from typing import Any

import numpy as np

from ..._backend import Array
from .launch import blocks_for, blocks_for_warps, empty, launch


def shortenings(inputs: tuple[Array, ...], compared: int, *limits: float) -> Array:
    """``inputs`` are the arrays of ``measure_chains``."""
    _, v, h, *_ = inputs
    rows, dtype = len(v), v.dtype
    measures, out = empty((5, rows), np.float64), empty(3, dtype)
    sizes = rows, compared, v.shape[1], h.shape[1]
    launch("measure_chains", dtype, blocks_for_warps(rows), *inputs, measures, *sizes)
    launch("shortenings", dtype, 1, measures, *limits, out, rows, compared)
    return out


def neighbour_weights(products: Array, falloff: float) -> Array:
    """As the entry point."""
    rows, out = len(products), empty(products.shape, products.dtype)
    launch("neighbour_weights", out.dtype, blocks_for_warps(rows), products, falloff, out, rows)
    return out


def proposal_inputs(rows: int, fields: Array, *args: Any) -> Array:
    """For so many components."""
    out = empty((rows, fields.shape[1]), fields.dtype)
    launch("proposal_inputs", out.dtype, blocks_for(out.size), fields, *args, out, *fields.shape)
    return out


def accepted(components: int, both: Array, *args: Any) -> Array:
    """For a proposal with so many components."""
    out = empty(size := (len(both) // 2, both.shape[1]), both.dtype)
    launch("accepted", out.dtype, blocks_for_warps(len(out)), both, *args, out, *size, components)
    return out
