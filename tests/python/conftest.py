import os
import re
import signal

import pellucid as pel
import pytest

# A software Vulkan driver compiles so slowly that it runs only these of the tests that every device shares.
ON_SOFTWARE_VULKAN = re.compile(
    r"test_numerics(_of_files)?.py::(?!test_more_elements|test_a_long_lazy)"
    r"|test_ops_agree_with.*-(bools|conversions|writing|binary-float32|whole-int8|whole-uint64)\]"
    r"|test_random_programs_agree|test_zeros_keep|test_an_index_outside|test_one_set_of_kernels.*gpt2"
    r"|test_families.py::test_products_in_every_layout.*(float16-33|float32-67)|test_scan_sort_and_scatter"
    r"|test_a_large_tensor_is_sampled|test_a_deep_product_is_split|test_a_bad_index_spares|test_a_step_with_a_bad"
    r"|test_a_random_kernel"
)


def pytest_configure() -> None:
    # A script's background jobs start with SIGINT ignored, which the programs that the tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def opened(request: pytest.FixtureRequest) -> pel.Device:
    try:
        found = pel.device(request.param)
    except pel.Error as error:
        pytest.skip(str(error))
    chosen = ON_SOFTWARE_VULKAN.search(request.node.nodeid) or os.environ.get("PELLUCID_TEST_ALL_VULKAN")
    if "a software driver" in found.description and not chosen:
        pytest.skip("a software Vulkan driver runs this test only with PELLUCID_TEST_ALL_VULKAN=1")
    return found


@pytest.fixture(params=["interp", "cpu", "cuda", "vulkan"])
def device(request: pytest.FixtureRequest) -> str:
    """The name of each device in turn. One that does not open here is skipped, with its reason."""
    return opened(request).name


@pytest.fixture(params=["cpu", "cpu:x86-avx2", "cpu:generic", "interp:sm_90a", "cuda", "vulkan", "vulkan:minimum"])
def target(request):
    """A device for each target. A GPU's programs also run in the interpreter, which finds races and stray accesses."""
    opened(request)
    return request.param


@pytest.fixture(params=["interp:sm_90a", "cuda"])
def gpu(request):
    """The name of a GPU, and of the interpreter that runs Hopper's programs."""
    return opened(request).name
