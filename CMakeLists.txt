cmake_minimum_required(VERSION 3.26)
project(jax_fattn LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Headers and nvcc come from the pip packages in pyproject.toml's build requirements.
function(locate_in_package variable package path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('${package}').locate_file('${path}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()
locate_in_package(XLA_INCLUDE jaxlib jaxlib/include)
locate_in_package(FRONTEND_INCLUDE nvidia-cudnn-frontend include)
locate_in_package(CUDNN_INCLUDE nvidia-cudnn-jit-cu13 nvidia/cudnn_jit/include)
locate_in_package(CUDA_ROOT nvidia-cuda-nvcc nvidia/cu13)

# The kernels are embedded and loaded through the driver, so no CUDA library is linked.
file(GLOB_RECURSE DEVICE_HEADERS xla_ffi/*.h xla_ffi/*.cuh)
function(embed_kernels name symbol source)
  list(TRANSFORM ARGN PREPEND "-gencode=")
  add_custom_command(
    OUTPUT ${name}_image.inc
    COMMAND "${CUDA_ROOT}/bin/nvcc" --fatbin -std=c++17 -O3 -ccbin "${CMAKE_CXX_COMPILER}" ${ARGN}
            -I "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/${source}" -o ${name}.fatbin
    COMMAND "${CUDA_ROOT}/bin/bin2c" --const --static --type longlong --name ${symbol}
            ${name}.fatbin > ${name}_image.inc
    DEPENDS ${source} ${DEVICE_HEADERS}
    VERBATIM)
endfunction()
embed_kernels(kernels kKernelsImage xla_ffi/kernels.cu
  arch=compute_80,code=sm_80 arch=compute_90,code=sm_90 arch=compute_100,code=sm_100
  arch=compute_120,code=sm_120 arch=compute_80,code=compute_80)
embed_kernels(hopper kHopperImage xla_ffi/hopper/kernels.cu arch=compute_90a,code=sm_90a)

nanobind_add_module(_native STABLE_ABI NOMINSIZE
  xla_ffi/call.cc
  xla_ffi/capture.cc
  xla_ffi/cudnn_graph.cc
  xla_ffi/executor.cc
  xla_ffi/handlers.cc
  xla_ffi/hopper/backward.cc
  xla_ffi/libraries.cc
  xla_ffi/module.cc
  xla_ffi/problem.cc
  xla_ffi/slicing.cc
  "${CMAKE_CURRENT_BINARY_DIR}/hopper_image.inc"
  "${CMAKE_CURRENT_BINARY_DIR}/kernels_image.inc")
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_include_directories(_native PRIVATE "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(_native SYSTEM PRIVATE
  "${XLA_INCLUDE}" "${FRONTEND_INCLUDE}" "${CUDNN_INCLUDE}" "${CUDA_ROOT}/include")
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
# The frontend only describes graphs; optimising it harder doubles the build for nothing.
set_source_files_properties(xla_ffi/cudnn_graph.cc PROPERTIES COMPILE_OPTIONS -O1)

install(TARGETS _native LIBRARY DESTINATION jax_fattn)
