# What `find_package(flyback)` reads. It lies in PREFIX/lib/cmake/flyback, and PREFIX may move.
if(NOT TARGET flyback::runtime)
  get_filename_component(flyback_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(flyback::runtime SHARED IMPORTED)
  set_target_properties(flyback::runtime PROPERTIES
    IMPORTED_LOCATION "${flyback_PREFIX}/lib/libflyback.so.0"
    IMPORTED_SONAME libflyback.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${flyback_PREFIX}/include")
endif()
