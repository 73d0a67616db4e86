"""Installs earlier releases of a framework beside the pinned one, in build/releases."""

import os
import re
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

RELEASES = Path(__file__).resolve().parents[2] / "build" / "releases"
REQUESTS = ["requests", "urllib3", "charset-normalizer", "certifi"]
# What a release needs beside it, by a pattern for PACKAGE-VERSION.
BESIDE = {
    r"transformers-4\.4[56]": ["tokenizers==0.20.3"],
    r"transformers-4\.(4[7-9]|5[0-5])": ["tokenizers==0.21.4"],
    r"transformers-(4\.5[67]|5\.[0-5]\.)": ["tokenizers==0.22.2"],
    r"transformers-5\.1?\d\.": ["huggingface_hub==1.5.0", "httpx", "httpcore", "certifi"],
    r"peft-0\.1[12]": ["transformers==4.45.2", "tokenizers==0.20.3"],
    r"accelerate-1\.[0-5]\.": ["transformers==4.45.2", "tokenizers==0.20.3"],
    r"transformers-4|peft|accelerate-1\.[0-5]\.": ["huggingface_hub==0.36.0", *REQUESTS],
}


class InstallFailed(Exception):
    """pip could not install a release."""


def install(package: str, version: str) -> Path:
    """Return the folder to put on PYTHONPATH for a release, and fill it first if need be."""
    target = RELEASES / f"{package}-{version}"
    RELEASES.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not (target / "complete").exists():
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--upgrade"]
            beside = [each for pattern, needs in BESIDE.items() if re.match(pattern, target.name) for each in needs]
            command = [*pip, "--target", str(target), f"{package}=={version}", *beside]
            env = os.environ | {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode:
                raise InstallFailed(f"cannot install {package} {version}:\n{done.stderr}")
            (target / "complete").touch()
    return target
