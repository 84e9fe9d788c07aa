# Writes OUTPUT, a C++ file that holds the text of each of FILES.
set(entries "")
foreach(path IN LISTS FILES)
  get_filename_component(name ${path} NAME)
  file(READ ${path} content)
  string(APPEND entries "      {\"${name}\", R\"embedded(${content})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"codegen/kernel_sources.h\"

std::span<const flyback::codegen::KernelSource> flyback::codegen::kernel_sources() {
  static const KernelSource sources[] = {
${entries}  };
  return sources;
}
")
