# Writes OUTPUT, a C++ file that defines FUNCTION from HEADER: the text of each of FILES, named by
# its path under ROOT.
set(entries "")
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH name ${ROOT} ${path})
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
