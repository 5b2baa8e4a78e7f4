import pellucid as pel
import pytest


@pytest.fixture(params=["interp", "cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    """The name of each device in turn. One that does not open here is skipped, with its reason."""
    try:
        return str(pel.zeros((), device=request.param).device)
    except pel.DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "cpu:x86-avx2", "cpu:generic", "interp:sm_90a", "cuda"])
def target(request):
    """A device for each target. A GPU's programs also run in the interpreter, which finds races and stray accesses."""
    try:
        pel.device(request.param)
    except pel.Error as error:
        pytest.skip(str(error))
    return request.param
