"""The reference implementations against torch.nn layers, and the conditions for running them."""

from types import SimpleNamespace

import pytest
import torch

import deepembed_ext as de
from deepembed_ext import reference
from deepembed_ext.fusion import make_unfused_copy
from deepembed_ext.ops import dispatch, native

from .helpers import call_packed
from .layer_cases import LAYER_CASES, get_first_output


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_published_vectors(word, expected):
    word = torch.tensor(word)
    assert [int(x) for x in reference.philox([word] * 4, word, word)] == expected


@pytest.mark.parametrize("make_case", LAYER_CASES.values(), ids=LAYER_CASES)
def test_float64_runs_the_reference_unless_strict(make_case, monkeypatch):
    module, inputs = make_case(0.0)
    module, inputs = module.double(), [x.double() if x.is_floating_point() else x for x in inputs]
    unfused_module = make_unfused_copy(module)
    with pytest.raises(RuntimeError, match=r"float64.*DEEPEMBED_STRICT"):
        module(*inputs)
    monkeypatch.delenv("DEEPEMBED_STRICT")
    torch.testing.assert_close(
        get_first_output(module(*inputs)), get_first_output(unfused_module(*inputs))
    )
    torch.testing.assert_close(module.state_dict(), unfused_module.state_dict())


@pytest.mark.parametrize(
    ("layer_class", "options"),
    [(de.nn.LSTM, {}), (de.nn.GRU, {}), (de.nn.LSTM, {"proj_size": 2, "bias": False})],
)
def test_recurrent_reference_with_lengths(fallbacks, layer_class, options):
    module = layer_class(3, 5, 2, bidirectional=True, batch_first=True, **options).double()
    input, lengths = torch.randn(4, 6, 3).double(), torch.tensor([2, 6, 1, 5])
    expected = call_packed(make_unfused_copy(module), input, None, lengths)
    torch.testing.assert_close(module(input, lengths=lengths), expected)


def test_reference_reports_the_column_of_an_invalid_index(fallbacks):
    with pytest.raises(IndexError, match="column 1"):
        de.nn.MultiEmbedding([3, 2]).double()(torch.tensor([[0, 2]]))


@pytest.mark.parametrize("make_case", LAYER_CASES.values(), ids=LAYER_CASES)
def test_another_device_runs_the_reference(fallbacks, make_case):
    module, inputs = make_case(0.1)
    shape = get_first_output(module(*inputs)).shape
    assert get_first_output(module.to("meta")(*(x.to("meta") for x in inputs))).shape == shape


def test_a_cpu_build_warns_once_about_cuda_and_names_the_wheel(fallbacks, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(native, "CUDA_LIBRARY", tmp_path / "absent.so")
    monkeypatch.setattr(native, "devices", {"cpu": native.devices["cpu"]})
    monkeypatch.setattr(native, "cuda_status", native._load_cuda())
    dispatch._warn_once_about_cuda.cache_clear()
    gpu_weight = SimpleNamespace(is_cpu=False, is_cuda=True, device=torch.device("cuda"))
    with pytest.warns(UserWarning, match=r"install the \+cu130 wheel") as caught:
        assert not dispatch.has_kernel(gpu_weight) and not dispatch.has_kernel(gpu_weight)
    assert len(caught) == 1
