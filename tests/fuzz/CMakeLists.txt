# One libFuzzer program for each parser. `make fuzz` builds and runs them.
add_stages(flyback_importer graph import)
target_link_libraries(flyback_importer PUBLIC flyback_runtime PRIVATE ${ZLIB_LIBRARY})
# With a second command for each of its files, clang-tidy would check them twice.
set_target_properties(flyback_importer PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)

add_library(json_mutator OBJECT EXCLUDE_FROM_ALL json_mutator.cpp)
target_link_libraries(json_mutator PRIVATE flyback_runtime)

add_custom_target(fuzzers)
foreach(parser archive formula graph manifest safetensors)
  add_executable(fuzz_${parser} EXCLUDE_FROM_ALL ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE flyback_importer)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${parser})
endforeach()
target_link_libraries(fuzz_graph PRIVATE json_mutator)
target_link_libraries(fuzz_manifest PRIVATE json_mutator)
