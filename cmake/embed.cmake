# Writes OUTPUT, a C++ file that defines FUNCTION from HEADER: the name and text of each of FILES.
set(entries "")
foreach(path IN LISTS FILES)
  get_filename_component(name ${path} NAME)
  file(READ ${path} content)
  string(APPEND entries "      {\"${name}\", R\"embedded(${content})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"${HEADER}\"

flyback::EmbeddedFiles ${FUNCTION}() {
  static const EmbeddedFile files[] = {
${entries}  };
  return files;
}
")
