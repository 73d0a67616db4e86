"""Opens a page in Chromium."""

import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--virtual-time-budget=10000",
    "--dump-dom",
]


def shown_by_browser(page, folder):
    """Return the markup of a page's main part once it has loaded. The browser keeps its files in this folder."""
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium refuses to start as root without it
    command = [CHROMIUM, *FLAGS, *sandbox, f"--user-data-dir={folder / 'profile'}", page.as_uri()]
    done = subprocess.run(command, capture_output=True, check=True, timeout=60)
    return done.stdout.decode().partition("<main>")[2].partition("</main>")[0]
