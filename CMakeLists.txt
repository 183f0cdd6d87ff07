# Builds the daemon's C client, checks that the kernels compile for every target GPU, and builds them
# for the host so that the tests can run their arithmetic. Installing hazehawk needs none of this.
cmake_minimum_required(VERSION 3.22)
project(hazehawk LANGUAGES C CXX)

add_library(hazehawk_client clients/c/hazehawk.c)
target_include_directories(hazehawk_client PUBLIC clients/c)
target_compile_features(hazehawk_client PUBLIC c_std_11)
target_compile_options(hazehawk_client PRIVATE -Wall -Wextra -Werror)
add_executable(hazehawk_push clients/c/example.c)
target_link_libraries(hazehawk_push PRIVATE hazehawk_client)

set(KERNELS ${PROJECT_SOURCE_DIR}/runtime/hazehawk/cuda/kernels.cu)

add_custom_command(
  OUTPUT kernels_host.cpp
  COMMAND ${CMAKE_COMMAND} -E copy ${KERNELS} kernels_host.cpp
  DEPENDS ${KERNELS})
add_library(hazehawk_host_kernels SHARED kernels_host.cpp)
target_compile_features(hazehawk_host_kernels PRIVATE cxx_std_17)
target_compile_options(hazehawk_host_kernels PRIVATE -O2 -Wall -Wextra -Werror)

find_program(NVCC nvcc HINTS /usr/local/cuda/bin)
if(NOT NVCC)
  message(STATUS "No nvcc: building the host kernels only")
  return()
endif()
execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE KNOWN_GPUS)
set(TARGET_GPUS sm_87 sm_89 sm_90) # Orin, RTX 4090, H100
if(KNOWN_GPUS MATCHES "sm_110")
  list(APPEND TARGET_GPUS sm_110) # Thor
endif()
foreach(gpu IN LISTS TARGET_GPUS)
  add_custom_command(
    OUTPUT kernels.${gpu}.cubin
    COMMAND ${NVCC} --cubin -arch=${gpu} --Werror all-warnings -o kernels.${gpu}.cubin ${KERNELS}
    DEPENDS ${KERNELS})
  list(APPEND CUBINS kernels.${gpu}.cubin)
endforeach()
add_custom_target(cubins ALL DEPENDS ${CUBINS})
