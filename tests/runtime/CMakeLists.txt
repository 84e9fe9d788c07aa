cmake_minimum_required(VERSION 3.16)
project(flyback_runtime_tests LANGUAGES C CXX)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
find_package(Threads REQUIRED)
if(NOT TARGET flyback::runtime)
  find_package(flyback 0.1 REQUIRED)
endif()

add_executable(stress stress.cpp)
target_link_libraries(stress PRIVATE flyback::runtime Threads::Threads ${CMAKE_DL_LIBS})
add_executable(api api.c)
target_link_libraries(api PRIVATE flyback::runtime)
