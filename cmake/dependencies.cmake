# The libraries that Flyback is built with. All are headers, but for zlib, which is linked
# statically. One that the system lacks comes from conda-forge, since its makers do not publish on
# PyPI.
option(FLYBACK_FETCH "Fetch the libraries even if the system has them" OFF)
set(FLYBACK_CHANNEL https://conda.anaconda.org/conda-forge CACHE STRING "conda-forge, or a mirror")

function(fetch_package variable package sha256)
  cmake_path(GET package FILENAME name)
  set(folder ${PROJECT_BINARY_DIR}/dependencies/${name})
  if(NOT EXISTS ${folder}/include)
    message(STATUS "Fetching ${name}")
    file(DOWNLOAD ${FLYBACK_CHANNEL}/${package}.conda ${folder}.zip EXPECTED_HASH SHA256=${sha256})
    file(ARCHIVE_EXTRACT INPUT ${folder}.zip DESTINATION ${folder})
    file(ARCHIVE_EXTRACT INPUT ${folder}/pkg-${name}.tar.zst DESTINATION ${folder})
  endif()
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

function(find_headers variable header package sha256)
  if(NOT FLYBACK_FETCH)
    find_path(${variable} ${header})
  endif()
  if(NOT ${variable})
    fetch_package(folder linux-64/${package} ${sha256})
    set(${variable} ${folder}/include PARENT_SCOPE)
  endif()
endfunction()

find_headers(JSON_INCLUDE nlohmann/json.hpp nlohmann_json-3.11.3-he02047a_1
             ce4bcced4f8eea71b7cac8bc3daac097abf7a5792f278cd811dedada199500c1)
find_headers(FMT_INCLUDE fmt/core.h fmt-10.2.1-h00ab1b0_0
             7b9ba098a3661e023c3555e01554354ac4891af8f8998e85f0fcbfdac79fc0d4)
find_headers(XXHASH_INCLUDE xxhash.h xxhash-0.8.3-hec8ed23_1
             540cf88e742b381244cbfdd2918cd5ed7523c1b0cc2945f3bb63620095c10e50)
find_headers(DLPACK_INCLUDE dlpack/dlpack.h dlpack-1.3-hecca717_0
             537cc39a2e0df25025b5a39efcf94439a68487cfa3b7dc04d85035749827ff7e)
if(NOT FLYBACK_COMPILER)
  return()
endif()

find_headers(CLI11_INCLUDE CLI/CLI.hpp cli11-2.7.2-h54a6638_1
             0520c8c4c7746e80ec53972a363e74cfc10914e0026432b32eb2ddf19f7c7ae8)
if(NOT FLYBACK_FETCH)
  find_library(ZLIB_LIBRARY libz.a)
endif()
if(NOT ZLIB_LIBRARY)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
    fetch_package(zlib linux-aarch64/zlib-1.3.2-hdc9db2a_3
                  3f3c296477cf26474660942f4d8ec104a8eee2cb1abc7c5bfec9ac1102c66451)
  else()
    fetch_package(zlib linux-64/zlib-1.3.2-h25fd6f3_3
                  16080a1c7724f7d25727cdc23c7658e0cec2db52448c1dc0c33467ee2c6e1c62)
  endif()
  set(ZLIB_LIBRARY ${zlib}/lib/libz.a)
  set(ZLIB_INCLUDE ${zlib}/include)
endif()
