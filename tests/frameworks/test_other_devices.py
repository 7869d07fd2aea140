"""Tensors on a device that no kernel serves. PyTorch's lazy device stands in for one."""

import pytest

from psd import optim
from tests.frameworks.cases import matrix
from tests.helpers import arrays_in, relative_error

torch = pytest.importorskip("torch")
from torch._lazy import mark_step, ts_backend  # noqa: E402

from psd.torch import Spectral  # noqa: E402

ts_backend.init()
RULES = ["sgd", "adam", "ssd", "rmsspectral", "muon", "adamspectral", "kronspectral"]


class LikeApplesGPU(torch.overrides.TorchFunctionMode):
    """Refuses float64, and any copy of more than one number to the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert function.__name__ not in ("numpy", "tolist", "__dlpack__", "__array__")
        for x in arrays_in(result):
            assert x.dtype != torch.float64
            assert x.device.type == "lazy" or x.numel() == 1
        return result


@pytest.mark.parametrize("name", RULES)
def test_they_are_stepped_where_they_are(name):
    shapes, ends = [(70, 60), (6, 2, 3), (5,)], []
    for device in "cpu", "lazy":
        params = [torch.tensor(matrix(shape)).to(device) for shape in shapes]
        optimizer = Spectral(params, 0.01, rule=getattr(optim, name))
        for step in range(3):
            for param in params:
                param.grad = torch.tensor(matrix(param.shape, step + 1)).to(device)
            with LikeApplesGPU() if device == "lazy" else torch.no_grad():
                optimizer.step()
            mark_step()
        ends.append([x.cpu().numpy() - matrix(x.shape) for x in params])
    for on_device, on_host in zip(*reversed(ends), strict=True):
        # The signs that an SVD chooses change the noise in a sketch.
        assert relative_error(on_device, on_host) < 0.03
