"""The cubic operators at 8192 x 8192, where one call takes minutes."""

from ..measuring import seconds
from ..racing import Result
from . import matrices


class CubicOperators(matrices.Operators):
    params = (["sharp", "newton_schulz"], [matrices.HUGE])
    time_psd = None

    def warm_up(self):
        """Compiling is nothing beside such a call."""

    def result(self):
        ours, peer = seconds(self.ours), min(map(seconds, self.peers))
        return Result(ours, peer, peer / ours)
