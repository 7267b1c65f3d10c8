# Builds the native executor: one library for each instruction set, of which Python loads the best.
cmake_minimum_required(VERSION 3.20)
project(sumout LANGUAGES NONE)

option(SUMOUT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(SUMOUT_STRICT "Treat warnings, and a missing compiler, as errors" OFF)

set(destination sumout/_execute/native)
if(SKBUILD_STATE STREQUAL "editable")
  set(destination "${PROJECT_SOURCE_DIR}/src/${destination}")
  file(WRITE "${PROJECT_BINARY_DIR}/sumout.pth" "${PROJECT_SOURCE_DIR}/src\n")
  install(FILES "${PROJECT_BINARY_DIR}/sumout.pth" DESTINATION .)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
# The kernels are written with the vector extensions of GCC and Clang.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  if(SUMOUT_STRICT)
    message(FATAL_ERROR "The native executor needs GCC or Clang.")
  endif()
  message(WARNING "Neither GCC nor Clang was found, so sumout will run on its XLA executor.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast $<$<BOOL:${SUMOUT_STRICT}>:-Werror>)
if(SUMOUT_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

set(source src/sumout/_execute/native/cpp)
add_library(handler OBJECT ${source}/handler.cc ${source}/plan.cc)
target_include_directories(handler SYSTEM PRIVATE "${jaxlib}/include")

set(kernels adjoints.cc banded.cc decode.cc dense.cc diagonals.cc flows.cc matrix.cc narrow_chain.cc rescue.cc
            shared.cc sparse.cc sweep.cc wide_chain.cc)
list(TRANSFORM kernels PREPEND ${source}/)
function(add_executor name)
  add_library(${name} MODULE ${kernels} $<TARGET_OBJECTS:handler>)
  target_compile_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX libsumout_ SUFFIX .so UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS ${name} DESTINATION "${destination}")
endfunction()

add_executor(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_executor(avx2 -mavx2 -mfma)
  add_executor(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
endif()

# The C function through which nutpie runs a compiled density.
add_library(relay MODULE src/sumout/pymc/_sampling/relay.cc)
target_include_directories(relay SYSTEM PRIVATE "${jaxlib}/include")
set_target_properties(relay PROPERTIES PREFIX libsumout_ SUFFIX .so)
install(TARGETS relay DESTINATION "${destination}")
