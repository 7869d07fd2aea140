"""The survey's cases that a GPU has, with both sides on it."""

from .. import gpu
from . import matrices, models, ways_in


def _without_threads(survey, *more_cases):
    functions, cases = survey.params
    return functions, [*(case for case in cases if not case.threads), *more_cases]


class GpuOperators(gpu.OnGpu, matrices.Operators):
    params, against = _without_threads(matrices.Operators, matrices.HUGE), "PyTorch"


class GpuSteps(gpu.OnGpu, matrices.Steps):
    params = _without_threads(matrices.Steps, matrices.HUGE)


class GpuNetworks(gpu.OnGpu, models.Networks):
    params = _without_threads(models.Networks)


class GpuRbms(gpu.OnGpu, models.Rbms):
    params = _without_threads(models.Rbms)


class GpuNetworkFit(gpu.OnGpu, ways_in.NetworkFit):
    params = _without_threads(ways_in.NetworkFit)


class GpuRbmFitting(gpu.OnGpu, ways_in.RbmFitting):
    params = _without_threads(ways_in.RbmFitting)
