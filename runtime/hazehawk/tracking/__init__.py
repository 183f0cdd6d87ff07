"""Identities that last from frame to frame."""

from hazehawk.tracking.motion import Thumbnail, thumbnail
from hazehawk.tracking.tracker import Tracker

__all__ = ["Thumbnail", "Tracker", "thumbnail"]
