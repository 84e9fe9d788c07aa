// The JSON of an exported program, with every operator's arguments.
#include "fuzz.h"
#include "import/import.h"

void flyback::fuzz(const Bytes& input) { import::read_program(input.view, {}).graph->str(); }
