cmake_minimum_required(VERSION 3.16)
project(flyback_examples LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
if(NOT TARGET flyback::runtime)
  find_package(flyback REQUIRED)
endif()

foreach(program classify decode)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE flyback::runtime)
endforeach()
