# Builds what follows under AddressSanitizer.
add_compile_options(-O1 -fsanitize=address -fno-omit-frame-pointer)
add_link_options(-fsanitize=address)
# With its checks inline, GCC takes minutes over the unrolled kernels.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
