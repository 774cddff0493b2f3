"""What lives on each GPU, and the streaming of the rest. The other packages use what is named here."""

from .budget import Footprints, Home, assign_homes, host_bytes, streamed_in, typical_turns
from .calls import CallTooLargeError
from .card import best_device, find_card
from .changes import changing, computing_on_gpu
from .footprint import Footprint, footprint_of
from .hooks import restore_hooks
from .joining import (
    Placement,
    check,
    converting,
    device_of,
    is_movable,
    leave_room,
    limits_for,
    note_of,
    place,
    settings_of,
    streamed_bytes,
)
from .leaving import moved_by_user, park, unplace
from .limits import Limits, MaxMemory, Settings, machine_limits, take_limits
from .loading import Landing
from .members import check_files, is_placed
from .roles import is_denoiser
from .system import total_memory
from .training import frozen_names, is_trained_on, train

__all__ = [
    "CallTooLargeError",
    "Footprint",
    "Footprints",
    "Home",
    "Landing",
    "Limits",
    "MaxMemory",
    "Placement",
    "Settings",
    "assign_homes",
    "best_device",
    "changing",
    "check",
    "check_files",
    "computing_on_gpu",
    "converting",
    "device_of",
    "find_card",
    "footprint_of",
    "frozen_names",
    "host_bytes",
    "is_denoiser",
    "is_movable",
    "is_placed",
    "is_trained_on",
    "leave_room",
    "limits_for",
    "machine_limits",
    "moved_by_user",
    "note_of",
    "park",
    "place",
    "restore_hooks",
    "settings_of",
    "streamed_bytes",
    "streamed_in",
    "take_limits",
    "total_memory",
    "train",
    "typical_turns",
    "unplace",
]
