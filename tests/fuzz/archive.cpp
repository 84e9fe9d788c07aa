// A whole `.pt2` file: the zip archive and its lists of weights.
#include "base/hash.h"
#include "fuzz.h"
#include "import/import.h"

void flyback::fuzz(const Bytes& input) {
  const import::Model model = import::read_archive(input, "model.pt2");
  for (const auto& [name, content] : model.weights) digest(content.view);
}
