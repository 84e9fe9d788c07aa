# `flyback::runtime`: the C API as a shared library, with its headers and its CMake package.
file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.cpp)
add_library(flyback_api SHARED ${api_sources})
add_library(flyback::runtime ALIAS flyback_api)
set_target_properties(flyback_api PROPERTIES OUTPUT_NAME flyback SOVERSION 0)
target_compile_definitions(flyback_api PRIVATE FLYBACK_VERSION="${PROJECT_VERSION}")
target_include_directories(flyback_api PUBLIC include ${DLPACK_INCLUDE})
target_link_libraries(flyback_api PRIVATE flyback_runtime)
target_link_options(flyback_api PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/api/exports.map)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(flyback-config-version.cmake COMPATIBILITY SameMajorVersion)

# A wheel puts all this into its environment's own lib and include, and cannot hold a link. So there
# `-lflyback` finds a linker script.
if(SKBUILD)
  set(prefix ${SKBUILD_DATA_DIR}/)
  set(links NAMELINK_SKIP)
  file(WRITE ${PROJECT_BINARY_DIR}/script/libflyback.so "INPUT(libflyback.so.0)\n")
  install(FILES ${PROJECT_BINARY_DIR}/script/libflyback.so DESTINATION ${prefix}lib)
endif()
install(TARGETS flyback_api LIBRARY DESTINATION ${prefix}lib ${links})
configure_file(cmake/flyback.pc.in flyback.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/flyback.pc DESTINATION ${prefix}lib/pkgconfig)
install(DIRECTORY include/flyback DESTINATION ${prefix}include)
install(FILES ${DLPACK_INCLUDE}/dlpack/dlpack.h DESTINATION ${prefix}include/flyback/dlpack)
install(FILES cmake/flyback-config.cmake ${PROJECT_BINARY_DIR}/flyback-config-version.cmake
        DESTINATION ${prefix}lib/cmake/flyback)
