"""Builds one variant's wheel for this Python, audits it, and adds it to that variant's index."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from .index import PROJECT, write_index

ROOT = Path(__file__).resolve().parents[1]


def find_nvcc() -> str | None:
    """Returns nvcc's path, searching in the same order as CMakeLists.txt."""
    cudacxx = os.environ.get("CUDACXX")
    cuda_home = os.environ.get("CUDA_HOME")
    candidates = [
        cudacxx,
        cuda_home and f"{cuda_home}/bin/nvcc",
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    return next((path for name in candidates if name and (path := shutil.which(name))), None)


def get_variant_environment(variant: str) -> dict[str, str]:
    """Returns the build's environment variables. Exits if `variant` does not match nvcc."""
    settings = {"DEEPEMBED_LOCAL_VERSION": variant, "DEEPEMBED_CUDA": "0"}
    if variant == "cpu":
        return settings
    if not (match := re.fullmatch(r"cu(\d\d)(\d)", variant)):
        sys.exit(f"the variant must be cpu, or a toolkit such as cu128, but is {variant!r}")
    release = ".".join(match.groups())
    advice = f"set CUDA_HOME to a CUDA {release} toolkit"
    if not (nvcc := find_nvcc()):
        sys.exit(f"{variant} needs nvcc: {advice}")
    if f"release {release}," not in subprocess.check_output([nvcc, "--version"], text=True):
        sys.exit(f"{nvcc} is not release {release}: {advice}")
    return settings | {"DEEPEMBED_CUDA": "1", "CUDACXX": nvcc}


def check_libraries(wheel: Path, variant: str) -> None:
    """Exits unless `wheel` contains exactly the shared libraries that `variant` requires."""
    expected = {f"deepembed_ext/_C{sysconfig.get_config_var('EXT_SUFFIX')}"}
    if variant != "cpu":
        expected.add("deepembed_ext/libdeepembed_cuda.so")
    with ZipFile(wheel) as archive:
        actual = {name for name in archive.namelist() if ".so" in Path(name).suffixes}
    if actual != expected:
        sys.exit(f"{wheel.name} should contain {sorted(expected)}, but has {sorted(actual)}")


def build_wheel(variant: str, output_directory: Path) -> Path:
    """Builds and indexes `variant`'s wheel under `output_directory`, and returns its path."""
    # auditwheel runs patchelf, which pip installs in this Python's scripts directory.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    environment = os.environ | get_variant_environment(variant) | {"PATH": path}

    def run_module(module: str, *arguments: str | Path) -> None:
        if subprocess.call([sys.executable, "-m", module, *arguments], env=environment):
            sys.exit(f"{module} failed; see its output above")

    run_module("auditwheel", "--version")  # fail before compiling if auditwheel is missing
    with TemporaryDirectory() as temporary_directory:
        build_directory, audit_directory = (
            Path(temporary_directory, "built"),
            Path(temporary_directory, "audited"),
        )
        # Builds from the sdist. Only torch's files are read, so its dependencies may be absent.
        run_module(
            "build", "--no-isolation", "--skip-dependency-check", "--outdir", build_directory, ROOT
        )
        excluded = ["--exclude", "libtorch*.so", "--exclude", "libc10*.so"]
        run_module(
            "auditwheel",
            "repair",
            *excluded,
            "--wheel-dir",
            audit_directory,
            *build_directory.glob("*.whl"),
        )
        (wheel,) = audit_directory.glob("*.whl")
        check_libraries(wheel, variant)
        project_directory = output_directory / variant / PROJECT
        project_directory.mkdir(parents=True, exist_ok=True)
        published_wheel = Path(shutil.copy(wheel, project_directory))
    write_index(output_directory / variant)
    return published_wheel


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m release.wheel", description=__doc__)
    parser.add_argument("variant", help="cpu, or the toolkit's release, such as cu128 or cu130")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="default: dist")
    args = parser.parse_args()
    print(build_wheel(args.variant, args.output))


if __name__ == "__main__":
    main()
