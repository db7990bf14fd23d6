from napari_deform.geometry.kernels import compile_kernel


def test_kernel_compiles_without_cache_directory():
    # numba cannot locate a cache directory for a function that has no source file.
    double = eval("lambda x: 2 * x")
    assert compile_kernel()(double)(4) == 8
