import hashlib
import os
import subprocess
import sys
import sysconfig
from zipfile import ZipFile

import pytest

from deepembed_ext import __version__
from release.index import PROJECT, write_index
from release.wheel import ROOT, check_libraries, get_variant_environment

EXTENSION = f"deepembed_ext/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
CUDA_LIBRARY = "deepembed_ext/libdeepembed_cuda.so"


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    program = tmp_path / "bin" / "nvcc"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.8, V12.8.93'\n")
    program.chmod(0o755)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return program


def test_index_links_each_wheel_with_its_hash(tmp_path):
    project_directory = tmp_path / PROJECT
    project_directory.mkdir()
    for python in ("cp312", "cp313"):
        (
            project_directory / f"deepembed_ext-1.0+cu128-{python}-{python}-linux_x86_64.whl"
        ).write_text(python)
        write_index(tmp_path)

    page = (project_directory / "index.html").read_text()
    assert page.count("<a ") == 2
    digest = hashlib.sha256(b"cp312").hexdigest()
    assert f'"deepembed_ext-1.0%2Bcu128-cp312-cp312-linux_x86_64.whl#sha256={digest}"' in page
    assert 'href="deepembed-ext/"' in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(("label", "suffix"), [("", ""), ("cu128", "+cu128")])
def test_label_becomes_the_local_version(label, suffix):
    environment = os.environ | {"DEEPEMBED_LOCAL_VERSION": label}
    command = [sys.executable, "setup.py", "--version"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output.strip() == __version__ + suffix


def test_cpu_variant_ignores_the_toolkit(nvcc):
    assert get_variant_environment("cpu") == {
        "DEEPEMBED_LOCAL_VERSION": "cpu",
        "DEEPEMBED_CUDA": "0",
    }


def test_cuda_variant_builds_with_the_nvcc_it_checked(nvcc):
    assert get_variant_environment("cu128") == {
        "DEEPEMBED_LOCAL_VERSION": "cu128",
        "DEEPEMBED_CUDA": "1",
        "CUDACXX": str(nvcc),
    }


@pytest.mark.parametrize(
    ("variant", "message"), [("cu130", "is not release 13.0"), ("cu12", "must be cpu, or")]
)
def test_invalid_variant_exits(nvcc, variant, message):
    with pytest.raises(SystemExit, match=message):
        get_variant_environment(variant)


@pytest.mark.parametrize(
    ("variant", "libraries"),
    [
        ("cpu", [CUDA_LIBRARY]),
        ("cu128", []),
        ("cu128", [CUDA_LIBRARY, "deepembed_ext.libs/libgomp-a34b3233.so.1"]),
    ],
)
def test_unexpected_or_missing_library_exits(tmp_path, variant, libraries):
    with ZipFile(tmp_path / "a.whl", "w") as archive:
        for name in [EXTENSION, *libraries]:
            archive.writestr(name, "")
    with pytest.raises(SystemExit, match="should contain"):
        check_libraries(tmp_path / "a.whl", variant)
