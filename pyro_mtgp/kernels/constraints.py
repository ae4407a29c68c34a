"""A constraint that gives a value units, so that optimisers and samplers move in steps of one."""

from torch import Tensor
from torch.distributions import AffineTransform, Transform, biject_to, constraints, transform_to


class Scaled(constraints.Constraint):
    """Any real value, reached as origin + unit · x from an unconstrained x."""

    def __init__(self, origin: Tensor | float, unit: Tensor) -> None:
        self.origin, self.unit = origin, unit

    def check(self, value: Tensor) -> Tensor:
        return value == value


@biject_to.register(Scaled)
@transform_to.register(Scaled)
def _scaled(constraint: Scaled) -> Transform:
    return AffineTransform(constraint.origin, constraint.unit)
