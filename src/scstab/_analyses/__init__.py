"""The registry of analyses."""

from .boundaries.analysis import BoundaryAnalysis
from .composition.analysis import Composition
from .differential_expression.analysis import DifferentialExpression
from .interface import Analysis
from .markers.analysis import Markers

ANALYSES: list[type[Analysis]] = [BoundaryAnalysis, DifferentialExpression, Composition, Markers]
"""In the order of their findings, methods sentences and report sections."""
