"""Finds people and vehicles in a drone's camera feed, through haze and darkness."""

from hazehawk.detections import Detections
from hazehawk.errors import HazehawkError, InputError, SetupError
from hazehawk.frames import Frame, Result
from hazehawk.options import Options
from hazehawk.picture import Picture
from hazehawk.pipeline import Pipeline
from hazehawk.tone import Smoother

__version__ = "0.2.0"
__all__ = [
    "Detections",
    "Frame",
    "HazehawkError",
    "InputError",
    "Options",
    "Picture",
    "Pipeline",
    "Result",
    "SetupError",
    "Smoother",
]
