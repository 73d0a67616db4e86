"""Installs earlier releases of a framework beside the pinned one, in build/releases."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = str(ROOT / "ci" / "venv")
REQUESTS = ["requests", "urllib3", "charset-normalizer", "certifi"]
# What a release needs beside it, by a pattern for PACKAGE-VERSION.
BESIDE = {
    r"transformers-4\.4[56]": ["tokenizers==0.20.3"],
    r"transformers-4\.(4[7-9]|5[0-5])": ["tokenizers==0.21.4"],
    r"transformers-(4\.5[67]|5\.0)": ["tokenizers==0.22.2"],
    r"transformers-5\.0": ["huggingface_hub==1.3.0", "httpx", "httpcore", "certifi"],
    r"peft-0\.1[12]": ["transformers==4.45.2", "tokenizers==0.20.3"],
    r"accelerate-1\.[0-5]\.": ["transformers==4.45.2", "tokenizers==0.20.3"],
    r"transformers-4|peft|accelerate-1\.[0-5]\.": ["huggingface_hub==0.36.0", *REQUESTS],
}


def install(package: str, version: str) -> Path:
    target = ROOT / "build" / "releases" / f"{package}-{version}"
    if not (target / "complete").exists():
        pip = [VENV, "pip", "install", "--no-deps", "--no-build-isolation", "--upgrade", "--target", str(target)]
        beside = [each for pattern, needs in BESIDE.items() if re.match(pattern, target.name) for each in needs]
        env = os.environ | {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
        done = subprocess.run([*pip, f"{package}=={version}", *beside], env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"cannot install {package} {version}:\n{done.stderr}")
        (target / "complete").touch()
    return target
