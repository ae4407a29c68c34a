"""Constraints that set the scale on which optimisers and samplers move a value."""

from torch import Tensor
from torch.distributions import AffineTransform, ExpTransform, Transform, biject_to, constraints, transform_to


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


class Logarithmic(constraints.greater_than):
    """Any positive value, reached as exp(x). torch's own constraint also multiplies by one and adds zero."""

    def __init__(self) -> None:
        super().__init__(0.0)


@biject_to.register(Logarithmic)
@transform_to.register(Logarithmic)
def _logarithmic(_: Logarithmic) -> Transform:
    return ExpTransform()


def above(floor: float) -> constraints.Constraint:
    return constraints.greater_than(floor) if floor else Logarithmic()
