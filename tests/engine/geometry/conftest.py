import pytest

from engine.geometry.device import CPU, make_torch_device


@pytest.fixture(scope="module", params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each backend. Torch on the CPU runs the same code path as CUDA."""
    return (
        CPU if request.param == "numpy" else make_torch_device("cpu" if request.param == "torch" else "cuda")
    )
