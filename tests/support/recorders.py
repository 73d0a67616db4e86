"""Makes a script's recorder that a test can enter and leave by itself."""

import pytest

from halfcheck.record.loop import Setup
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.recorder import ScriptRecorder


def script_recorder():
    recorder = ScriptRecorder(Frameworks(), Setup(), give_up=pytest.fail)
    recorder.is_started = True  # `start` would enter it for good
    return recorder
