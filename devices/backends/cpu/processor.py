"""What the host's processor is, and how much of it this process may use."""

from __future__ import annotations

import math
import os
import platform
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

_IDENTIFYING = ("model name", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "cpu", "isa")


@cache
def identity() -> tuple[str, str]:
    """The processor's name, and a text that differs whenever code built for one may not run on another."""
    if sys.platform == "win32":
        import winreg

        name, place = platform.machine(), r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            name = winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
        # The registry does not list the instruction sets, which a virtual machine may hide, so machines share nothing.
        return name, f"{sysconfig.get_platform()} {name} {platform.node()}"
    fields: dict[str, str] = {}
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            if key.strip() in _IDENTIFYING:
                fields[key.strip()] = value.strip()
    if sys.platform == "darwin":
        with suppress(OSError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            fields["model name"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    # With nothing to go by, a cache that several machines share must not mix them up.
    details = repr(fields) if fields else platform.node()
    return fields.get("model name", platform.machine()), f"{sys.platform} {platform.machine()} {details}"


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The cores in this process's affinity mask, within its container's quota."""
    return max(1, math.ceil(min(len(allowed_cores()), cpu_quota())))


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest limit, in cores, of this process's control group and its ancestors, in version 1 or 2."""
    quota = math.inf
    try:
        lines = membership.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return quota
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (relative, *relative.parents)):
            with suppress(OSError, ValueError, ZeroDivisionError):
                allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota
