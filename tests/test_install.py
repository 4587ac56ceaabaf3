"""The package as a user gets it: built, installed outside the checkout, and running the README's first example."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from attnkern.compat.vllm import register

pytest.importorskip("hatchling")
build = pytest.importorskip("build")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return Path(build.ProjectBuilder(ROOT).build("sdist", tmp_path_factory.mktemp("sdist")))


@pytest.fixture(scope="module")
def wheel(sdist):
    """From the sdist, which shows that this is complete."""
    with tarfile.open(sdist) as archive:
        archive.extractall(sdist.parent, filter="data")
    return Path(build.ProjectBuilder(sdist.parent / sdist.name.removesuffix(".tar.gz")).build("wheel", sdist.parent))


def test_the_sdist_holds_only_what_builds_the_wheel(sdist):
    with tarfile.open(sdist) as archive:
        top = {Path(name).parts[1] for name in archive.getnames()}
    assert top == {"attnkern", ".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


def test_the_wheel_is_pure_python_typed_and_licensed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    info = wheel.name.replace("-py3-none-any.whl", ".dist-info")
    with zipfile.ZipFile(wheel) as archive:
        code = {name for name in archive.namelist() if not name.startswith(info)}
        assert "License-Expression: BSD-3-Clause" in archive.read(f"{info}/METADATA").decode().splitlines()
        assert archive.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    sources = (*ROOT.glob("attnkern/**/*.py"), *ROOT.glob("attnkern/triton/tuned/*.json"))
    assert code == {"attnkern/py.typed", *(str(path.relative_to(ROOT)) for path in sources)}


def test_the_readme_example_runs_from_the_wheel(wheel, tmp_path):
    _install_and_run_example(wheel, tmp_path)


@pytest.mark.from_git
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_readme_example_runs_from_a_git_url(tmp_path):
    _install_and_run_example(f"git+{ROOT.as_uri()}", tmp_path)


def _install_and_run_example(source, folder):
    """The dependencies are those of this interpreter, so nothing is downloaded."""
    target = folder / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-cache-dir", "--no-compile", "--target", target, source], cwd=folder, check=True)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    script = folder / "example.py"
    script.write_text(
        f"import flash_attn\n{example}\nassert out.shape == q.shape and out.isfinite().all()\nprint(attnkern.__file__)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), environment.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "attnkern", "run", script]
    printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    assert Path(printed.splitlines()[-1]) == target / "attnkern" / "__init__.py"

    (installed,) = metadata.distributions(path=[str(target)])
    (plugin,) = installed.entry_points.select(group="vllm.general_plugins")
    assert plugin.load() is register
