"""Slatewise as it is installed, away from the checkout."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_demo(tmp_path, origin):
    venv.create(environment := tmp_path / "environment")
    packages = next(environment.glob("lib/*/site-packages"))
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        # From a copy, so that nothing left over from an earlier build gets in.
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "source"], check=True)
        subprocess.run([*PIP, "wheel", "--no-deps", "-w", tmp_path, tmp_path / "source"], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    subprocess.run([*PIP[:3], "--python", environment / "bin/python", "install", "--no-deps", requirement], check=True)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"slatewise"}
    # The dependencies are borrowed. The editable install's own hook does not come with them.
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])

    printed = subprocess.check_output([environment / "bin/slatewise", "demo"], cwd=tmp_path, text=True)
    assert "Trained and swapped in: intent-000001" in printed
    assert "after: Slatewise" in printed
    assert "<svg" in (tmp_path / "slatewise-demo" / "report.html").read_text()
    assert list((packages / "slatewise" / "models" / "__pycache__").glob("*.nbi"))
