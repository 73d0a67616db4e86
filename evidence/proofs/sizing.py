"""The options that all proofs share."""

import argparse


def parser(description: str | None) -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(description=description)
    shared.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    shared.add_argument("--every", type=int, default=1, metavar="N", help="run about one in N of its cases")
    return shared
