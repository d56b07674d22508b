"""Prints the extra that suits this machine's NVIDIA driver and GPUs: cuda12, cuda13, or nothing where neither does.

The Makefile runs it before anything is installed, so it needs only the standard library.
"""

import re
import subprocess

#: CUDA 13 builds for no GPU of a lower compute capability, although its drivers still run some.
OLDEST_FOR_13 = 7.5


def nvidia_smi(*arguments):
    """What it prints, or nothing if it is missing or stuck. It may list some GPUs and fail on another."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def suited_extra():
    driver = re.search(r"CUDA[A-Z ]* Version *: *(\d+)\.", nvidia_smi())
    if driver is None or int(driver[1]) < 12:
        return ""
    answers = nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader").split()
    # CUDA 12 serves old and new GPUs alike, so it is the choice wherever one is old or unknown.
    are_new = answers and all(re.fullmatch(r"\d+\.\d+", text) and float(text) >= OLDEST_FOR_13 for text in answers)
    return "cuda13" if int(driver[1]) >= 13 and are_new else "cuda12"


if __name__ == "__main__":
    print(suited_extra())
