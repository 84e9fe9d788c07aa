cmake_minimum_required(VERSION 3.25)
project(flyback VERSION 0.1.0 LANGUAGES CXX)

option(FLYBACK_COMPILER "Build the compiler, and not only the runtime" ON)
option(FLYBACK_TESTS "Build the C++ tests" OFF)
option(FLYBACK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG") # The time goes into kernels, which are compiled apart.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffunction-sections)
add_link_options(LINKER:--gc-sections)
if(FLYBACK_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include(cmake/dependencies.cmake)
find_package(Threads REQUIRED)

# With CMAKE_UNITY_BUILD, each folder is one translation unit, which parses the headers only once.
function(unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(add_stages library)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  add_library(${library} STATIC ${sources})
  unite_folders(${library})
endfunction()

add_stages(flyback_runtime base symbolic program runtime)
target_include_directories(flyback_runtime PUBLIC src)
target_include_directories(flyback_runtime SYSTEM PUBLIC ${DLPACK_INCLUDE} ${FMT_INCLUDE} ${JSON_INCLUDE}
                           PRIVATE ${XXHASH_INCLUDE})
target_link_libraries(flyback_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# These go through every byte of the weights.
set_source_files_properties(src/base/hash.cpp src/packaging/value_range.cpp PROPERTIES COMPILE_OPTIONS -O3)
# This one holds fmt's definitions.
set_source_files_properties(src/base/text.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

include(cmake/runtime.cmake)
add_executable(serve EXCLUDE_FROM_ALL tests/runtime/serve.cpp) # For `make test-arm`.
target_link_libraries(serve PRIVATE flyback_runtime)
if(NOT FLYBACK_COMPILER)
  return()
endif()

add_stages(flyback_compiler graph import rewrite select loops schedule codegen compiler interpreter
           packaging report)
# Each kernel family has constants of its own, under the names that the others use.
file(GLOB families src/select/families/*.cpp)
set_source_files_properties(${families} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(flyback_compiler PUBLIC FLYBACK_VERSION="${PROJECT_VERSION}")
target_include_directories(flyback_compiler SYSTEM PRIVATE ${ZLIB_INCLUDE})
target_link_libraries(flyback_compiler PUBLIC flyback_runtime PRIVATE ${ZLIB_LIBRARY})

# Kernel templates and the reports' page are real source files, which the compiler carries as text.
function(embed folder header function)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS src/${folder}/*)
  string(MAKE_C_IDENTIFIER ${folder} name)
  add_custom_command(
    OUTPUT ${name}.cpp
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DROOT=${PROJECT_SOURCE_DIR}/src/${folder}
            -DOUTPUT=${name}.cpp -DHEADER=${header} -DFUNCTION=flyback::${function}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${files} cmake/embed.cmake
    VERBATIM)
  target_sources(flyback_compiler PRIVATE ${name}.cpp)
endfunction()
embed(codegen/kernels codegen/kernel_sources.h codegen::kernel_sources)
embed(report/page report/page.h report::page_files)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(flyback ${cli_sources})
target_include_directories(flyback SYSTEM PRIVATE ${CLI11_INCLUDE})
target_link_libraries(flyback PRIVATE flyback_compiler)

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
  if(SKBUILD_SABI_COMPONENT) # Before Python 3.12, only nanobind's split mode has a stable ABI.
    set(stable_abi BACKEND_MODULE nanobind_backend)
  endif()
  nanobind_add_module(_native NOMINSIZE ${stable_abi} ${binding_sources})
  target_link_libraries(_native PRIVATE flyback_compiler)
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS _native DESTINATION flyback)
  install(TARGETS flyback DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS flyback DESTINATION bin)
endif()

if(FLYBACK_TESTS)
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(flyback_tests ${test_sources})
  unite_folders(flyback_tests)
  target_link_libraries(flyback_tests PRIVATE flyback_compiler GTest::gmock_main rapidcheck)
  # Tests build these themselves. Here they tell clang-tidy their flags.
  add_subdirectory(examples/deploy EXCLUDE_FROM_ALL)
  add_subdirectory(tests/runtime EXCLUDE_FROM_ALL)
  add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)
endif()
