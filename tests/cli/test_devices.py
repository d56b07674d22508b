import json
import os
import subprocess
import sys

import tercet
from tercet import cli


def test_the_listing_agrees_with_the_library(capsys):
    assert cli.main(["devices", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    usable = [entry for entry in report["devices"] if entry["usable"]]
    assert [(e["name"], e["exact"], "float64" in e["float_dtypes"]) for e in usable] == [
        (device.info.name, device.info.exact, device.info.float64) for device in tercet.list_devices()
    ]
    assert report["auto"]["name"] == tercet.get_device().info.name

    assert cli.main(["devices"]) == 0
    text = capsys.readouterr().out
    assert all(entry["name"] in text and entry["description"] in text for entry in usable)


def test_each_unusable_back_end_says_what_to_install():
    code = "import sys; sys.modules.update(cupy=None, pyopencl=None); import tercet.__main__"
    environment = os.environ | {"CC": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", code, "devices"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    lines = {line.split()[0]: line for line in done.stdout.splitlines() if line}
    for name, extra in {"cuda": "cuda13", "opencl": "opencl", "cpu": "ziglang"}.items():
        assert "unusable" in lines[name] and f"'{extra}' extra" in lines[name]
    assert lines['"auto"'] == '"auto" is numpy'


def test_a_bad_default_device_does_not_stop_the_listing(monkeypatch, capsys):
    monkeypatch.setenv("TERCET_DEVICE", "abacus")
    assert cli.main(["devices"]) == 0
    text = capsys.readouterr().out
    assert "\nnumpy " in text and "\"auto\" fails: TERCET_DEVICE: got 'abacus'" in text
