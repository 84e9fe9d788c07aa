// A safetensors file: as inputs or a cache entry, and as a `.fly` file.
#include "base/safetensors.h"

#include "base/hash.h"
#include "fuzz.h"
#include "program/program.h"

void flyback::fuzz(const Bytes& input) {
  for (const StoredTensor& tensor : parse_safetensors(input).tensors) digest(tensor.data.view);
  program::parse_package(input);
}
