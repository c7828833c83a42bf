"""Drives CMakeLists.txt, which is the only description of the build."""

import os
import runpy
import shutil
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import ExecError, PlatformError


def get_version() -> str:
    public_version = runpy.run_path("deepembed_ext/__init__.py")["__version__"]
    label = os.environ.get("DEEPEMBED_LOCAL_VERSION")
    return f"{public_version}+{label}" if label else public_version


def find_program(name: str, directory_attribute: str) -> str | None:
    """Finds the executable `name`, preferring its Python package's, which may not be on PATH."""
    try:
        directory = getattr(import_module(name), directory_attribute)
    except (ImportError, AttributeError):
        directory = ""
    return shutil.which(name, path=directory) or shutil.which(name)


class CMakeBuild(build_ext):
    def run(self) -> None:
        cmake, ninja = find_program("cmake", "CMAKE_BIN_DIR"), find_program("ninja", "BIN_DIR")
        requirements = {
            name: list(metadata.distributions(name=name)) for name in ("torch", "pybind11")
        }
        requirements |= {"cmake": cmake, "ninja": ninja}
        if missing := " ".join(name for name in requirements if not requirements[name]):
            raise PlatformError(
                f"the build is missing requirements: run `{sys.executable} -m pip install "
                f"{missing}`, or build with isolation"
            )

        settings = {
            "CMAKE_MAKE_PROGRAM": ninja,
            "Python_EXECUTABLE": sys.executable,
            "DEEPEMBED_OUTPUT_DIR": Path(self.get_ext_fullpath("deepembed_ext._C"))
            .resolve()
            .parent,
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        configure = ["-G", "Ninja", "-S", ".", "-B", self.build_temp, *options]
        for arguments in (configure, ["--build", self.build_temp]):
            if subprocess.call([cmake, *arguments]):
                raise ExecError("CMake failed; see its output above")


# setuptools packs whatever its build directory contains, so every build gets an empty one.
os.makedirs("build", exist_ok=True)
with TemporaryDirectory(prefix="setup-", dir="build") as build_directory:
    setup(
        version=get_version(),
        ext_modules=[Extension("deepembed_ext._C", sources=[])],
        cmdclass={"build_ext": CMakeBuild},
        options={"build": {"build_base": build_directory}},
    )
